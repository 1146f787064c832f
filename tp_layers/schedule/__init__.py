"""Overlap across layers: deferred weight gradients, early re-gathers, and pipelined stretches."""
