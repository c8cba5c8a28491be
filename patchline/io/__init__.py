"""Local and remote bytes: limits, retries and atomic writes."""
