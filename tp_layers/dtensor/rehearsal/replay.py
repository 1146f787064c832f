"""Running the hollow model as one rank would run the sharded one.

The linear layers return that rank's part of their recorded outputs. `compare` checks that each is
then given that rank's part of its recorded input. `watch` also shards the tokens, and watches the
run as a real first call is watched.
"""

import functools
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from tp_layers.dtensor import audit, dense
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.plan import child_of, is_column, is_experts, is_row, parent_of
from tp_layers.dtensor.rehearsal.hollow import Hollow, noise
from tp_layers.dtensor.rehearsal.recording import (
    Recording,
    Scene,
    copied,
    keeping_nothing,
    main_outputs,
    parameter_names,
)
from tp_layers.dtensor.sharding_plan import ShardingPlan
from tp_layers.dtensor.shares import Span, take, tensor_split, width
from tp_layers.kernels import torch_compat
from tp_layers.schedule.shadows import shadowed

_TOLERANCE = 1e-5  # of a tensor's largest value


class Replay:
    """After an exception, the recording's `running` says where it came from."""

    def __init__(self, recording: Recording, scene: Scene, plan: ShardingPlan, rank: int) -> None:
        self.scene = scene
        self.recording = recording
        self.plan = plan
        self.rank = rank
        self.calls: Counter[str] = Counter()  # of each linear layer
        self.is_audit = False
        self.region: str | None = None  # the last that was entered
        self.leading: tuple[int, ...] | None = None  # while the tokens are sharded

    def compare(self) -> None:
        scene = self.scene
        with torch.no_grad(), self._playing():
            output = self.recording.modules[scene.name](**copied(scene.arguments))
        for got, wanted in zip(main_outputs(output), scene.outputs, strict=True):
            _compare(got, wanted)

    def watch(self) -> None:
        scene = self.scene
        self.is_audit = True
        module = self.recording.modules[scene.name]
        arguments = copied(scene.arguments)
        shards_loss = self.sharded_head is not None
        if shards_loss:
            arguments["labels"] = arguments["input_ids"]

        def call() -> Any:
            if not shards_loss:
                return main_outputs(module(**arguments))
            with shadowed(module, _loss_function=lambda *_, **__: torch.zeros(())):
                return module(**arguments)[0]

        with keeping_nothing(), self._playing():
            audit.Auditor(None, Calls(True), self.plan.head_sizes).run(module, {}, None, call)

    @property
    def sharded_head(self) -> str | None:
        is_loss = self.is_audit and self.scene.is_training and not self.scene.name
        return self.plan.sharded_head if is_loss else None

    def _playing(self) -> Any:
        forwards = {}
        for name, module in self.recording.modules.items():
            forward: Any = functools.partial(type(module).forward, module)
            if name in self.recording.linears:
                forward = functools.partial(self._linear, name)
            elif name in self.recording.experts:
                forward = functools.partial(self._experts, name)
            elif torch_compat.parameters(module):
                forward = functools.partial(self._with_parameters, name, forward)
            if name in self.plan.local_heads:
                forward = functools.partial(self._with_local_heads, name, forward)
            if self.is_audit:
                forward = self._with_tokens(name, forward)
            forwards[name] = forward
        return self.recording.playing(forwards, self.scene.is_training)

    def _spans(self, name: str) -> tuple[Span, ...] | None:
        """This rank's part of a Column's output or of a Row's input. None: all."""
        style: Any = self.plan.styles.get(name)
        is_sharded = name == self.sharded_head
        if not (is_column(style) or is_row(style)) or (style.whole_features and not is_sharded):
            return None
        return style.shares_of(self.recording.linears[name], self.plan.ranks)[self.rank]

    def _linear(self, name: str, input: Tensor) -> Tensor:
        if self.is_audit and name not in self.plan.styles:
            # One output feature is enough for the rules to see what the real layer will do.
            weight = torch.ones(1, input.shape[-1], requires_grad=True)
            if self.leading is not None and self.plan.sees_tokens(name):
                audit.mark(weight, Kind.SUMMED)
            kind = audit.kind_of(nn.functional.linear(input, weight))
            output = self._stub(name, input)
            return output if kind is None else audit.mark(output, kind)
        return self._stub(name, input)

    @audit.unwatched
    def _stub(self, name: str, input: Tensor) -> Tensor:
        style: Any = self.plan.styles.get(name)
        spans = self._spans(name)
        call = self.scene.calls_before.get(name, 0) + self.calls[name]
        self.calls[name] += 1
        if not self.is_audit:
            wanted = self.recording.inputs[name][call]
            _compare(input, take(wanted, -1, spans) if is_row(style) and spans else wanted)

        leading = input.shape[:-1]
        if self.leading is not None and is_row(style):
            if leading not in (self.leading, (math.prod(self.leading),)):
                raise ValueError("its Row is not given all tokens")
            return self._own_tokens(dense.out_features(self.recording.linears[name]))
        if self.leading is not None and self.plan.takes_tokens(name):
            _require_own_tokens(input)
            leading = self.leading  # type: ignore[assignment]
        output = self.recording.output_of(name, call, leading).requires_grad_().clone()
        if is_row(style) or spans is None:
            return output
        blocks = tuple(length for _, length in spans) if style.blocks != 1 else ()
        kind = Kind.FEATURES if style.is_watched else Kind.PROVEN
        return audit.mark(take(output, -1, spans), kind, blocks)

    @audit.unwatched
    def _experts(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs["hidden_states"]
        return noise(name, hidden.shape).requires_grad_().clone()

    def _with_parameters(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = self.recording.modules[name]
        values = {}
        in_unit = self.plan.unit_of(name) is not None
        for short, parameter in torch_compat.parameters(module).items():
            cut = self.plan.cuts.get(child_of(name, short)) if in_unit else None
            sees_tokens = self.leading is not None and self.plan.sees_tokens(name)
            if parameter is None or isinstance(parameter, Hollow) or not (cut or sees_tokens):
                continue
            if cut and cut.dim is not None:
                values[short] = audit.mark(
                    take(parameter, cut.dim, cut.shares[self.rank]), Kind.PROVEN
                )
            else:
                values[short] = audit.mark(parameter.clone(), Kind.SUMMED)
        with shadowed(module, **values):
            return forward(*args, **kwargs)

    def _with_local_heads(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        def unbound(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs)

        module = self.recording.modules[name]
        return self.plan.local_heads[name].run(self.rank, unbound, module, args, kwargs)

    def _with_tokens(self, name: str, forward: Any) -> Any:
        """What sequence parallelism does at the borders of a region, and of the modules in it."""
        module = self.recording.modules[name]
        is_block = parent_of(name) in self.plan.regions and bool(name)
        siblings = list(self.recording.modules[parent_of(name)].children()) if is_block else []
        opens = is_block and (name == self.scene.name or module is siblings[0])
        closes = is_block and (name == self.scene.name or module is siblings[-1])
        has_experts = is_experts(self.plan.styles.get(child_of(name, "experts")))
        if not (opens or closes or has_experts or name in self.plan.parents):
            return forward
        first = parameter_names(module)[0]

        def run(*args: Any, **kwargs: Any) -> Any:
            x = args[0] if args else kwargs[first]
            if opens:
                self.region = parent_of(name)
                self.leading = tuple(x.shape[:-1])
                x = self._own_tokens(x.shape[-1])
            elif self.leading is not None and has_experts:
                return self._own_tokens(x.shape[-1])
            elif self.leading is not None and name in self.plan.parents:
                _require_own_tokens(x)
                x = audit.mark(torch.ones(()).expand(*self.leading, x.shape[-1]), Kind.STAND_IN)
            output = forward(x, *args[1:], **kwargs) if args else forward(**kwargs | {first: x})
            return self._gathered(output) if closes else output

        return run

    @audit.unwatched
    def _own_tokens(self, features: int) -> Tensor:
        assert self.leading is not None
        rows = tensor_split(math.prod(self.leading), self.rank, self.plan.ranks)[1]
        shape = (*[1] * (len(self.leading) - 1), rows, features)
        return audit.mark(noise("", shape).requires_grad_().clone(), Kind.TOKENS)

    @audit.unwatched
    def _gathered(self, output: Any) -> Any:
        assert self.leading is not None
        if not isinstance(output, Tensor | tuple):
            raise ValueError(f"its blocks return a {type(output).__name__}")
        shard = output if isinstance(output, Tensor) else output[0]
        _require_own_tokens(shard)
        whole = noise("", (*self.leading, shard.shape[-1])).requires_grad_().clone()
        self.leading = None
        return whole if isinstance(output, Tensor) else (whole, *output[1:])


def distinct_ranks(plan: ShardingPlan) -> list[int]:
    """The last one of each set of ranks whose tensors have the same shapes."""
    tables = [getattr(style, "shares", None) for style in plan.styles.values()]
    shapes = {
        tuple(width(shares[rank]) for shares in tables if shares): rank
        for rank in range(plan.ranks)
    }
    return sorted(shapes.values(), reverse=True)


def _require_own_tokens(x: Tensor) -> None:
    if audit.kind_of(x) != Kind.TOKENS:
        raise ValueError("a layer in it is given another tensor than the hidden states")


def _compare(got: Tensor, wanted: Tensor) -> None:
    if got.shape != wanted.shape:
        raise ValueError(f"it computes a shape of {list(got.shape)}, for {list(wanted.shape)}")
    if got.is_floating_point() and got.numel():
        largest = wanted.detach().nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(got, wanted, 0, _TOLERANCE * largest):
            raise ValueError("it computes other values")
