"""Running trained networks: the predictor, test-time views, out-of-distribution scores and export."""
