"""Whole jobs, composed from loaders and encoders."""
