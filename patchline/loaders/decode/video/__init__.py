"""Decoding the frames that are wanted of a video, with PyAV in worker processes. Workers import no torch."""
