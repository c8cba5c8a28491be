"""Output format 1, which docs/output-format.md describes."""
