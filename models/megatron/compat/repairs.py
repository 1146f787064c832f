"""Makes Megatron do what it refuses, ignores or gets wrong without Transformer Engine and apex.

These repairs are apart from the fused layers, so that stock and fused runs can share them.
"""

from tp_layers.models.megatron.installed import mindspeed_is_loaded
from tp_layers.models.replacements import Replacements

_owners: set[str] = set()
_replaced = Replacements()


def install(owner: str) -> None:
    """The repairs stay until every owner has removed them."""
    from tp_layers.models.megatron.compat import (
        attention,
        latent_attention,
        norms,
        recompute,
        torch_adam,
    )
    from tp_layers.models.megatron.patch import main_grad

    if not _owners:
        for module in (main_grad, norms, recompute):
            module.repair(_replaced)
        if not mindspeed_is_loaded():  # it brings its own attention and Adam
            for module in (attention, latent_attention, torch_adam):
                module.repair(_replaced)
    _owners.add(owner)


def remove(owner: str) -> None:
    _owners.discard(owner)
    if not _owners:
        _replaced.close()
