"""From an encoded image to upright 8-bit RGB pixels."""
