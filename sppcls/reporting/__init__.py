"""Rendering results for the terminal, report.html and W&B, for any task."""
