"""`tp-layers bench`: ours beside the unfused forms, interleaved."""
