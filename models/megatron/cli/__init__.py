"""The flags that a Megatron script gains, and the checks on its own."""
