"""Puts the fused layers into Megatron, and reports which layers they serve."""
