"""The tools that work on a model or an output: search, info and verify."""
