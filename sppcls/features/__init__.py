"""The feature cache, its loader, and linear solvers on frozen features."""
