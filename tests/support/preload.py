"""Imported once by the fork server, so that a new rank starts in milliseconds."""

import importlib
import os
import warnings

from tp_layers.models.device import best_device_type
from tp_layers.models.prepare import prepare_megatron

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or no forked rank could use CUDA
DEVICE = best_device_type()

prepare_megatron(DEVICE)  # with an accelerator, Megatron is not rewritten
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for name in ("tp_layers.recipes.train.trainer", "torch._dynamo", "matplotlib.figure"):
        importlib.import_module(name)
