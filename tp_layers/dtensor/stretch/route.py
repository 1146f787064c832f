"""How a stretch reaches beyond its own block.

A block returns its real output. It has also computed the next block's q, k and v from that, and
leaves them on the Route. They count only if that very output is what the next block is given. Part
of that output's gradient passes it by, so only transformers' own models do this: they hand it to
nobody else. In other models a stretch ends with its block.
"""

from typing import Any, Self

from torch import Tensor, nn

from tp_layers.dtensor import audit
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.sequence import Region
from tp_layers.dtensor.survey import has_hooks
from tp_layers.kernels import torch_compat
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule import choice, vote
from tp_layers.schedule.ahead import Ahead


class BlockList:
    def __init__(self, name: str, region: Region | None, calls: Calls, group: Group) -> None:
        self.name = name
        self.region = region
        self.calls = calls
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as the blocks that refer to it are

    @property
    def leading(self) -> tuple[int, ...] | None:
        return None if self.region is None else self.region.leading


class Route(Ahead):
    """Lasts for one call of the module that runs the list."""

    def __init__(self, blocks: BlockList, owner: nn.Module, short: str, may_cross: bool) -> None:
        super().__init__()
        self.blocks = blocks
        self.modules = list(owner.get_submodule(short).children())
        self._owner = owner
        self._may_cross = may_cross
        self._is_agreed: bool | None = None

    def why_no_stretch(self, hidden: Tensor, rows: int) -> str | None:
        """All ranks call this together, before anything that hooks may change."""
        group = self.blocks.group
        reason = choice.why_no_stretch(group, hidden, rows)
        if reason is None and self._is_agreed is None:
            self._is_agreed = vote.ranks_agree(self._owner, group, hidden.device)
        return reason or (None if self._is_agreed else vote.DIFFERENT)

    def is_open(self, module: nn.Module) -> bool:
        """Whether a stretch may pass this block's borders. FSDP and checkpoints stand there."""
        is_checkpointed = module.training and getattr(module, "gradient_checkpointing", False)
        if not self._may_cross or is_checkpointed or module not in self.modules:
            return False
        if "_tp_block" not in vars(module):  # a wrapper has taken its place
            return False
        is_compiled = torch_compat.is_compiled(module) or "forward" in vars(module)
        return not (is_compiled or has_hooks(module) or torch_compat.has_saved_tensors_hooks())

    def takes_terms(self, embedding: nn.Module, terms: Tensor) -> bool:
        """Whether the embedding may leave its sum to the first block."""
        if audit.is_watching() or terms.dim() != 3 or not self._may_cross:
            return False
        if self.why_no_stretch(terms, terms.shape[:-1].numel()) or choice.is_watched():
            return False
        return self.is_open(self.modules[0]) and not has_hooks(embedding) and not has_hooks(None)
