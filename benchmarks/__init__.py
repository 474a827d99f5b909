"""Speed and robustness benchmarks, each against a baseline. Run them with `python -m benchmarks`."""
