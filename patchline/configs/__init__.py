"""From JSON and YAML to frozen plans: the job schema, the processor plan and model files."""
