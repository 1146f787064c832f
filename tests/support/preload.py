"""Imported once by the fork server, so that a new rank starts in milliseconds."""

import warnings

from tp_layers.models import enable_megatron_on_cpu

enable_megatron_on_cpu()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import tp_layers.recipes.trainer  # noqa: F401 (and with it most of Megatron)
