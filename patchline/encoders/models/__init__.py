"""One file for each architecture that has a packed encoder."""
