"""What commands share: launching, the output directory, processes, data sets, runs and results."""
