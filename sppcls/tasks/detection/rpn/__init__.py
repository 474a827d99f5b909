"""Learned proposals: the region proposal network and its training targets."""
