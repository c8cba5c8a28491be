"""A job's schema, and building a job from YAML, `--set` or Python arguments."""
