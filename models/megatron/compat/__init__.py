"""Repairs of what Megatron refuses, ignores or gets wrong. repairs.py lists them."""
