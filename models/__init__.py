"""tp-layers in Megatron. Importing this does not import Megatron."""

from typing import TYPE_CHECKING

from tp_layers.kernels.lazy import lazy_names

if TYPE_CHECKING:
    from tp_layers.models.megatron.cli.flags import add_arguments
    from tp_layers.models.megatron.patch.api import (
        patch_megatron,
        patch_model,
        unpatch_megatron,
        unpatch_model,
    )
    from tp_layers.models.megatron.patch.report import PatchReport
    from tp_layers.models.megatron_cpu.enable import enable_megatron_on_cpu

__all__ = [
    "PatchReport",
    "add_arguments",
    "enable_megatron_on_cpu",
    "patch_megatron",
    "patch_model",
    "unpatch_megatron",
    "unpatch_model",
]

__getattr__ = lazy_names(
    __name__,
    {
        "megatron_cpu.enable": ("enable_megatron_on_cpu",),
        "megatron.cli.flags": ("add_arguments",),
        "megatron.patch.api": (
            "patch_megatron",
            "patch_model",
            "unpatch_megatron",
            "unpatch_model",
        ),
        "megatron.patch.report": ("PatchReport",),
    },
)
