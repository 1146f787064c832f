"""The LSTM on plain tensors: its cell, its time loop, and the single-device op."""
