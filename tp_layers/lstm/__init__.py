"""The sharded LSTM: the module, its choice of route, and the autograd functions of the routes."""

from tp_layers.lstm.module import OPTIONS, SequenceParallelLSTM, State

__all__ = ["OPTIONS", "SequenceParallelLSTM", "State"]
