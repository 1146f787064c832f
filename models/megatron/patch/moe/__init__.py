"""Megatron's MoELayer, with our dispatch, experts and combine between its router and its sum."""
