"""The ops that only encoders use."""
