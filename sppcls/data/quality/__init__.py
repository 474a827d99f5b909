"""Checks of a data set: near-duplicates, leaks, label conflicts, boxes and flips."""
