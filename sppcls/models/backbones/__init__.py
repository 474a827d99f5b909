"""Networks that map images of any size to feature maps."""
