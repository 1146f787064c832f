"""One block: whether its stretch can be pipelined, and running it so."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from tp_layers.dtensor import audit
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.shared_input import SharedInput
from tp_layers.dtensor.stretch import steps, tracing
from tp_layers.dtensor.stretch.tracing import Program, UnknownBlock
from tp_layers.dtensor.survey import has_hooks
from tp_layers.dtensor.wrapping import first_parameter, original_class
from tp_layers.schedule import choice
from tp_layers.schedule.choice import Pipelining
from tp_layers.schedule.shadows import shadowed

_UNSEEN = "its attention has not been seen"


class Attention(NamedTuple):
    """What a watched call has shown of a block's attention. Its layers are given by name."""

    name: str
    columns: tuple[str, ...]
    row: str
    returns_tuple: int  # its length, or 0


class Projected(NamedTuple):
    """The work that the stretch before has done for a block."""

    input: Tensor  # the attention's
    qkv: Tensor  # [all tokens, the features of its Columns]


class Block:
    """It holds no module, so a deep copy of the model runs on itself."""

    def __init__(self, name: str, blocks: Any) -> None:
        self.name = name
        self.blocks = blocks  # its BlockList
        self.attention: Attention | str = _UNSEEN

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def watch(self, module: nn.Module, forward: Callable[[], Any]) -> Any:
        """Runs the block as it is, and sees whether its attention returns its Row's output."""
        name, attention = next(
            ((n, m) for n, m in module.named_children() if _is_unit(m)), ("", None)
        )
        if attention is None:
            self.attention = "it has no attention made of plain Columns and a Row"
            return forward()
        calls: list[tuple[str, Any]] = []

        def spy(name: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            calls.append((name, inner(*args, **kwargs)))
            return calls[-1][1]

        with contextlib.ExitStack() as stack:
            for short, part in (("", attention), *attention.named_children()):
                if not short or tracing.is_column(part) or tracing.is_row(part):
                    stack.enter_context(
                        shadowed(part, forward=functools.partial(spy, short, part.forward))
                    )
            output = forward()
        if self.attention is _UNSEEN or not isinstance(self.attention, str):  # one obstacle stays
            self.attention = _as_seen(name, attention, calls)
        return output

    def trace(self, module: nn.Module, args: Any, kwargs: Any) -> Program:
        assert isinstance(self.attention, Attention)
        forward = functools.partial(original_class(module).forward, module)

        def call(x: Any) -> Any:
            if args:
                return forward(x, *args[1:], **kwargs)
            return forward(**{**kwargs, first_parameter(module): x})

        attention = module.get_submodule(self.attention.name)
        return tracing.trace(module, attention, self.attention.returns_tuple, call)

    def choose(
        self, module: nn.Module, x: Tensor, rows: int, is_sharded: bool, args: Any, kwargs: Any
    ) -> tuple[Pipelining | str, Program | None]:
        reason = self._why_not(module)
        if reason is not None:
            return reason, None
        try:
            program = self.trace(module, args, kwargs)
        except UnknownBlock as error:
            return str(error), None
        parts = [self.row(module)], list(program.columns), [program.row], self.columns(module)
        layers = [layer_of(linear) for linears in parts for linear in linears]
        if any(each.has_all_features or each.sequence_dim is not None for each in layers):
            return "one of its linear layers takes or returns all features", None
        if any(each.group != layers[0].group or not each.use_local_output for each in layers):
            return "its linear layers have styles of their own", None
        if any(layer_of(column).blocks for column in parts[1][1:]):
            return "its MLP has several fused projections", None
        outlines = [
            steps.outline(part, x, is_sharded, at % 2 == 1) for at, part in enumerate(parts)
        ]
        return choice.for_stretch(outlines, x, rows), program

    def columns(self, module: nn.Module) -> list[Any]:
        assert isinstance(self.attention, Attention)
        attention = module.get_submodule(self.attention.name)
        return [getattr(attention, name) for name in self.attention.columns]

    def row(self, module: nn.Module) -> Any:
        assert isinstance(self.attention, Attention)
        return getattr(module.get_submodule(self.attention.name), self.attention.row)

    def attend(
        self, module: nn.Module, program: Program, input: Tensor, qkv: Tensor | None
    ) -> Tensor:
        """The attention's own forward, up to the input of its Row."""
        if qkv is not None:
            input = self._carrying(module, input, qkv)
        args, kwargs = program.attention_arguments
        args = [input if value is program.attention_input else value for value in args]
        kwargs = {
            k: input if value is program.attention_input else value for k, value in kwargs.items()
        }
        attended: list[Tensor] = []

        def row(x: Tensor) -> Tensor:
            attended.append(x)
            return x

        with shadowed(self.row(module), forward=row):
            output = program.attention(*args, **kwargs)
        if (
            len(attended) != 1
            or (output[0] if isinstance(output, tuple) else output) is not attended[0]
        ):
            reason = (
                "its attention has changed since its first call; set TP_LAYERS_SCHEDULE=regather"
            )
            raise self.blocks.group.refuse(audit.refusal(self.name, reason))
        return attended[0]

    def _carrying(self, module: nn.Module, input: Tensor, qkv: Tensor) -> Tensor:
        """The attention's input, with its Columns' outputs on it."""
        columns = self.columns(module)
        leading = layer_of(columns[0]).leading
        shared = SharedInput(input, leading)
        shape = leading or input.shape[:-1]
        sizes = [steps.width_of(column) for column in columns]
        outputs = qkv.view(*shape, -1).unsafe_split_with_sizes(sizes, -1)
        for column, output in zip(columns, outputs, strict=True):
            shared.outputs[layer_of(column).projection] = output
        return shared.carrier()

    def _why_not(self, module: nn.Module) -> str | None:
        if isinstance(self.attention, str):
            return self.attention
        if has_hooks(None):
            return "every module has a hook"
        for name, part in module.named_modules():
            if name and has_hooks(part):
                return f"its {name} has a hook"
        if not all(map(tracing.is_column, self.columns(module))) or not tracing.is_row(
            self.row(module)
        ):
            return "its attention's linear layers have been replaced"
        return None


def _is_unit(module: nn.Module) -> bool:
    return any(layer_of(m).projection for m in module.children() if tracing.is_column(m))


def _as_seen(name: str, attention: nn.Module, calls: list[tuple[str, Any]]) -> Attention | str:
    """`calls` has the name and the output of each of its layers, and last its own."""
    names = [short for short, _ in calls]
    if len(calls) < 3 or names[-1] or len(set(names)) < len(names):
        return "its attention does not run each of its layers once"
    *columns, row, _ = names
    if not all(tracing.is_column(getattr(attention, short)) for short in columns):
        return "its attention is not Columns and then one Row"
    if not all(layer_of(getattr(attention, short)).projection for short in columns):
        return "its attention has a Column with another input"
    output = calls[-1][1]
    if (output[0] if isinstance(output, tuple) else output) is not calls[-2][1]:
        return "its attention does not end with its Row"
    return Attention(name, tuple(columns), row, len(output) if isinstance(output, tuple) else 0)
