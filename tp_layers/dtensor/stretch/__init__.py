"""A parallelized model's blocks, with their token-wise stretch in chunks."""
