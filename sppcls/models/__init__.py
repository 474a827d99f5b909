"""Backbones, the network around them, and its checkpoint format."""
