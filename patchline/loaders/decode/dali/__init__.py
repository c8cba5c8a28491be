"""Decoding JPEGs and augmenting with DALI. Only `driver` can be imported without DALI."""
