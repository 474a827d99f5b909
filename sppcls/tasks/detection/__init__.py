"""The SPP-net detector (section 4 of the paper)."""
