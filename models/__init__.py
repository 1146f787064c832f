"""tp-layers in Megatron. Importing this does not import Megatron."""

from typing import TYPE_CHECKING

from tp_layers.lazy import lazy_names

if TYPE_CHECKING:
    from tp_layers.models.cpu import enable_megatron_on_cpu
    from tp_layers.models.flags import add_arguments
    from tp_layers.models.patch import patch_megatron, patch_model, unpatch_megatron, unpatch_model
    from tp_layers.models.report import PatchReport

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
        "cpu": ("enable_megatron_on_cpu",),
        "flags": ("add_arguments",),
        "patch": ("patch_megatron", "patch_model", "unpatch_megatron", "unpatch_model"),
        "report": ("PatchReport",),
    },
)
