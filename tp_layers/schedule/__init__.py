"""Overlap across layers: deferred weight gradients, early re-gathers, and the token-wise stretch."""
