"""The column- and row-parallel linear modules."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tp_layers import functional
from tp_layers.autograd import Plan
from tp_layers.collectives import gather_features, replicated, split_features
from tp_layers.copies import why_not_plain
from tp_layers.gradients import serve_torchs_clipping
from tp_layers.groups import Ranks, group_of
from tp_layers.kernels.runtime.group import Group
from tp_layers.module import ShardedModule
from tp_layers.sharding import Sharding

InitMethod = Callable[[Tensor], object]


class _ParallelLinear(ShardedModule):
    weight: nn.Parameter
    bias: nn.Parameter | None
    sequence_parallel: bool
    sequence_dim = 0

    def __init__(
        self,
        weight: Sharding,
        bias: bool,
        group: Group,
        init_method: InitMethod | None,
        device: Any,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(group)
        serve_torchs_clipping()
        self.out_features, self.in_features = weight.whole_shape
        self._init_method = init_method
        self._add_parameter("weight", weight, device, dtype)
        if bias:
            sharding = Sharding((self.out_features,), 0 if weight.dim == 0 else None)
            self._add_parameter("bias", sharding, device, dtype)
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As nn.Linear does; or `init_method` on the whole weight, and a zero bias."""
        if self._init_method is None:
            bound = 1 / math.sqrt(self.in_features or math.inf)
            methods: dict[str, InitMethod] = {
                "weight": lambda whole: nn.init.kaiming_uniform_(whole, math.sqrt(5)),
                "bias": lambda whole: whole.uniform_(-bound, bound),
            }
        else:
            methods = {"weight": self._init_method, "bias": nn.init.zeros_}
        for name in self.shardings:
            self._initialize(name, methods[name])

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """This rank's shard of a layer that is the same on every rank.

        It copies the weight and the bias, and warns if the layer does more, as through a hook.
        """
        if isinstance(linear, nn.Linear) and (reason := why_not_plain(linear, nn.Linear)):
            warnings.warn(f"from_linear copies only the values, though {reason}", stacklevel=2)
        device = options.pop("device", None)
        options |= {"device": "meta", "dtype": options.get("dtype") or linear.weight.dtype}
        sizes: Any = linear.in_features, linear.out_features, linear.bias is not None
        return cls(*sizes, **options)._copy_from(linear, device)

    def to_linear(self) -> nn.Linear:
        """The whole layer. All ranks call this together."""
        linear = nn.Linear(self.in_features, self.out_features, self.bias is not None, "meta")
        self._copy_to(linear)
        return linear

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, "
            f"sequence_parallel={self.sequence_parallel}, "
            f"rank {self.group.rank} of {self.group.size}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """Sharded by output feature: [sequence share, ..., in] -> [sequence, ..., out share].

    sequence_parallel    False: the input is the whole sequence, the same on every rank
    gather_output        return all output features
    skip_bias_add        return (output without bias, bias), to fuse the addition elsewhere
    uneven               exchange the shards' lengths when a call has no `seq_len`
    keep_gathered        save the gathered input for backward: more memory, one gather fewer
    backend, chunks, compress    as in `coc_ops`
    sequence_dim         1 for [batch, sequence, features]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = True,
        gather_output: bool = False,
        skip_bias_add: bool = False,
        uneven: bool = False,
        keep_gathered: bool = False,
        group: Ranks = None,
        backend: str | None = None,
        chunks: int | None = None,
        compress: str | None = None,
        init_method: InitMethod | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        sequence_dim: int = 0,
    ) -> None:
        weight = Sharding((out_features, in_features), dim=0)
        super().__init__(
            weight, bias, group_of(group, backend, chunks, compress), init_method, device, dtype
        )
        self.sequence_parallel = sequence_parallel
        self.sequence_dim = sequence_dim
        self.gather_output = gather_output
        self.skip_bias_add = skip_bias_add
        self.uneven = uneven
        self.keep_gathered = keep_gathered

    def forward(self, input: Tensor, seq_len: int | None = None) -> Any:
        plan = Plan(self.group, self.sequence_parallel, self.keep_gathered, None, self.out_features)
        bias = None if self.skip_bias_add else self.bias
        output = functional.column_along(
            self.sequence_dim, input, self.weight, bias, plan, seq_len, self.uneven
        )
        if not self.skip_bias_add:
            return self._finished(output)
        return self._finished(output), None if self.bias is None else self._finished(self.bias)

    def _finished(self, shard: Tensor) -> Tensor:
        return (
            gather_features(shard, self.group, self.out_features) if self.gather_output else shard
        )


class RowParallelLinear(_ParallelLinear):
    """Sharded by input feature: [sequence, ..., in share] -> [sequence share, ..., out].

    sequence_parallel    False: the output is the whole sequence, the same on every rank
    input_is_parallel    False: the input has all features, and the layer takes its share
    skip_bias_add        return (output without bias, bias), to fuse the addition elsewhere
    uneven               accept a length that does not divide by the rank count
    backend, chunks, compress    as in `coc_ops`
    sequence_dim         1 for [batch, sequence, features]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sequence_parallel: bool = True,
        input_is_parallel: bool = True,
        skip_bias_add: bool = False,
        uneven: bool = False,
        group: Ranks = None,
        backend: str | None = None,
        chunks: int | None = None,
        compress: str | None = None,
        init_method: InitMethod | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        sequence_dim: int = 0,
    ) -> None:
        weight = Sharding((out_features, in_features), dim=1)
        super().__init__(
            weight, bias, group_of(group, backend, chunks, compress), init_method, device, dtype
        )
        self.sequence_parallel = sequence_parallel
        self.sequence_dim = sequence_dim
        self.input_is_parallel = input_is_parallel
        self.skip_bias_add = skip_bias_add
        self.uneven = uneven

    def forward(self, input: Tensor) -> Any:
        if not self.input_is_parallel and isinstance(input, Tensor):
            if input.shape[-1] != self.in_features:
                problem = f"input must have {self.in_features} features, got {list(input.shape)}"
                raise self.group.refuse(ValueError(problem))
            input = split_features(input, self.group)
        bias: Tensor | None = self.bias
        if bias is not None and self.sequence_parallel:
            bias = replicated(bias, self.group)
        plan = Plan(self.group, self.sequence_parallel, features=self.in_features)
        added = None if self.skip_bias_add else bias
        output = functional.row_along(
            self.sequence_dim, input, self.weight, added, plan, self.uneven
        )
        return (output, bias) if self.skip_bias_add else output
