"""Triton code that needs no peers: the 8-bit codec, and the instructions that kernels share."""
