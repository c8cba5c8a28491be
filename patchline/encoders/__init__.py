"""Models that turn a `Batch` into features."""
