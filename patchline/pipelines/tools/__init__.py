"""What works on a model or a finished output: search, info and verify."""
