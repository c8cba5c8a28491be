"""Masks and boxes: `read` is their stage, and `follow` takes them through their image's views and into a batch."""
