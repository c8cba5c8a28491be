"""Decoding on the CPU, in worker processes where that pays. Workers import no torch."""
