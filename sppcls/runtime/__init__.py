"""Devices, the distributed context, resource limits, atomic files and terminal output."""
