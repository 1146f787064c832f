"""Sharding a model in place: its modules keep their code, and its parameters become DTensors.

A DTensor tells PyTorch's tools what the whole parameter is. The forward pass never computes on
one: each module unwraps its parameters, and plain tensors flow between the modules.
"""
