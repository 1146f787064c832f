"""Megatron's transformer layers, with their token-wise stretch in chunks."""
