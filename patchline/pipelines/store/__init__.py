"""Output format 1, which docs/output.md describes."""
