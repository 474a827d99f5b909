"""Tensor operations. Shapes: N images, C channels, H rows, W columns, R regions of interest (RoIs), B bins."""
