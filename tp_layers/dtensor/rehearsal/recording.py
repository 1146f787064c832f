"""One run of the hollow model, and what it shows of the flow between the linear layers.

Each linear layer returns a new leaf of autograd's graph. So the leaves that its input reaches are
the layers and parameters that this input is computed from: its sources.
"""

import contextlib
import functools
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_layers.dtensor import dense, experts
from tp_layers.dtensor.containers import tensors_in
from tp_layers.dtensor.plan import parent_of
from tp_layers.dtensor.rehearsal.hollow import Hollow, hollow_copy, noise, sizes_unlike
from tp_layers.dtensor.structure import ancestors
from tp_layers.dtensor.styles import why_not_linear
from tp_layers.kernels import torch_compat
from tp_layers.schedule.shadows import shadowed

OUTPUT = "the output"
_INPUT = "the input"


class Scene(NamedTuple):
    """A call of the model, or of a block that the model's call did not reach."""

    name: str
    arguments: dict[str, Any]
    is_training: bool
    calls_before: dict[str, int]  # of each layer, in the scenes before this one
    outputs: list[Tensor]


class Recording:
    def __init__(self, model: nn.Module) -> None:
        self.read: set[str] = set()  # the layers whose weights others compute with
        self.running: list[str] = []  # modules, the innermost last
        self.twin = hollow_copy(model, self._note_use)
        self.modules = dict(self.twin.named_modules())
        originals = {name: dense.base_of(model.get_submodule(name)) for name in self.modules}
        self.linears = {n: m for n, m in originals.items() if why_not_linear(m) is None}
        self.experts = [name for name, module in originals.items() if experts.is_experts(module)]
        blocks = filter(None, dict.fromkeys(map(self.block_of, self.linears)))
        self.kinds = {block: self._kind_of(block) for block in blocks}

        self.scenes: list[Scene] = []
        self.failure = "a rehearsal did not reach it"
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)  # of each call of a layer
        self.leaves: dict[str, Tensor] = {}  # of the parameters, and of each layer's first call
        self.sources: dict[str, set[str]] = defaultdict(set)  # of layers, blocks and OUTPUT
        self.arguments: dict[str, dict[str, Any]] = {}  # of each layer's ancestors' first call
        self._reached: dict[Any, frozenset[str]] = {}  # by autograd's node
        for name, parameter in self.twin.named_parameters():
            self._add_leaf(name, parameter.token if isinstance(parameter, Hollow) else parameter)
        self._record_scenes()

    def block_of(self, name: str) -> str:
        """The innermost member of a list around this module, or "" if it is in none."""
        lists = nn.ModuleList, nn.Sequential
        inside = (at for at in ancestors(name) if at)
        return next((at for at in inside if isinstance(self.modules[parent_of(at)], lists)), "")

    def consumers(self, source: str) -> set[str]:
        return {name for name, sources in self.sources.items() if source in sources}

    def output_of(self, name: str, call: int, leading: tuple[int, ...]) -> Tensor:
        return noise(f"{name} {call}", (*leading, dense.out_features(self.linears[name])))

    @contextlib.contextmanager
    def playing(self, forwards: dict[str, Callable[..., Any]], is_training: bool) -> Iterator[None]:
        """These modules have other forwards. If one raises, `running` still says where."""

        def forward(name: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self.running.append(name)
            output = inner(*args, **kwargs)
            self.running.pop()
            return output

        self.running.clear()
        torch.default_generator.manual_seed(0)
        with contextlib.ExitStack() as stack:
            for name, module in self.modules.items():
                tracked = functools.partial(forward, name, forwards.get(name, module.forward))
                stack.enter_context(shadowed(module, forward=tracked, training=is_training))
            yield

    def _kind_of(self, block: str) -> int:
        """Equal for the blocks of one list that are built alike."""
        module = self.modules[block]
        shapes = tuple((name, parameter.shape) for name, parameter in module.named_parameters())
        return hash((re.sub(r"\d+", "*", block), tuple(map(type, module.modules())), shapes))

    def _note_use(self, parameter: str) -> None:
        if parent_of(parameter) not in self.running:
            self.read.add(parent_of(parameter))

    def _add_leaf(self, name: str, leaf: Tensor) -> None:
        self.leaves.setdefault(name, leaf)
        self._reached[torch.autograd.graph.get_gradient_edge(leaf).node] = frozenset([name])

    def _sources_of(self, x: Tensor) -> frozenset[str]:
        if isinstance(x, Hollow) or not x.requires_grad:
            return frozenset()
        root = torch.autograd.graph.get_gradient_edge(x).node
        stack = [root]
        while stack:
            before = [node for node, _ in stack[-1].next_functions if node is not None]
            if unknown := [node for node in before if node not in self._reached]:
                stack += unknown
            else:
                found = frozenset().union(*map(self._reached.get, before))  # type: ignore[arg-type]
                self._reached.setdefault(stack.pop(), found)
        return self._reached[root]

    def _record_scenes(self) -> None:
        counts = (vars(module).items() for module in self.modules.values())
        heads = {n for items in counts for key, n in items if "head" in key and type(n) is int}
        config = getattr(self.twin.config, "get_text_config", lambda: None)()
        heads.add(vars(config).get("num_attention_heads", 0))
        leading = sizes_unlike({count for count in heads if isinstance(count, int)})
        if (arguments := _text_arguments(self.twin, leading)) is not None:
            # Training may add paths for gradients, and a cache may count heads.
            self._record("", arguments, is_training=True)
            cached = {name: True if name == "use_cache" else x for name, x in arguments.items()}
            self._record("", cached, is_training=False)
        failed = set()
        for block, kind in self.kinds.items():
            if block not in self.sources and kind not in failed:
                first = next(m for n, m in self.linears.items() if n.startswith(f"{block}."))
                x = noise(block, (*leading, dense.in_features(first))).requires_grad_()
                self._add_leaf(_INPUT, x)
                if not self._record(block, _block_arguments(self.modules[block], x), True):
                    failed.add(kind)

    def _record(self, where: str, arguments: dict[str, Any], is_training: bool) -> bool:
        parents = {at for name in self.linears for at in ancestors(name)}
        forwards: dict[str, Any] = {name: functools.partial(self._parent, name) for name in parents}
        forwards |= {name: functools.partial(self._linear, name) for name in self.linears}
        forwards |= {name: functools.partial(self._experts, name) for name in self.experts}
        known = {name: len(calls) for name, calls in self.inputs.items()}
        known_sources = set(self.sources)
        try:
            with self.playing(forwards, is_training):
                output = self.modules[where](**copied(arguments))
        except Exception as error:  # any code may run here, on input that it was not written for
            if not where:
                self.failure = (
                    f"a rehearsal failed in {self.running[-1] or 'the model'}: {brief(error)}"
                )
            self.inputs = defaultdict(list, {n: self.inputs[n][:k] for n, k in known.items()})
            self.sources = defaultdict(set, {name: self.sources[name] for name in known_sources})
            self.leaves = {
                name: leaf
                for name, leaf in self.leaves.items()
                if name not in self.modules or name in known
            }
            return False
        self.scenes.append(Scene(where, arguments, is_training, known, main_outputs(output)))
        for tensor in main_outputs(output):
            self.sources[OUTPUT] |= self._sources_of(tensor)
        return True

    def _parent(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        module = self.modules[name]
        given = zip(parameter_names(module), args, strict=False)
        self.arguments.setdefault(name, {**dict(given), **kwargs})
        if name not in self.kinds:
            return type(module).forward(module, *args, **kwargs)
        # Only the first block of each kind is differentiated, so the others keep no activations.
        is_first = not any(
            block in self.sources for block, kind in self.kinds.items() if kind == self.kinds[name]
        )
        with contextlib.nullcontext() if is_first else keeping_nothing():
            output = type(module).forward(module, *args, **kwargs)
        for tensor in main_outputs(output):
            self.sources[name] |= self._sources_of(tensor)
        return output

    def _linear(self, name: str, input: Tensor) -> Tensor:
        if input.shape[-1] != dense.in_features(self.linears[name]):
            raise ValueError(f"{name} got {input.shape[-1]} features")
        output = self.output_of(name, len(self.inputs[name]), input.shape[:-1])
        return self._new_leaf(name, [input], output)

    def _experts(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        given = tensors_in([args, kwargs])
        hidden = args[0] if args else kwargs["hidden_states"]
        return self._new_leaf(name, [hidden, *given], noise(name, hidden.shape))

    def _new_leaf(self, name: str, inputs: list[Tensor], output: Tensor) -> Tensor:
        self.inputs[name].append(inputs[0])
        for tensor in inputs if torch.is_grad_enabled() else ():
            self.sources[name] |= self._sources_of(tensor)
        if torch_compat.has_saved_tensors_hooks():  # nothing is differentiated here
            token = torch.zeros((), dtype=torch.float32, requires_grad=True)
            self._add_leaf(name, token)
            return output + token
        self._add_leaf(name, output.requires_grad_())
        return output.clone()  # which may be changed in place


def keeping_nothing() -> Any:
    """A graph that is built inside this holds no memory, and cannot be differentiated."""
    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)


def brief(error: object) -> str:
    return textwrap.shorten(str(error), 120) or "an error"


def copied(arguments: dict[str, Any]) -> dict[str, Any]:
    return torch_compat.tree_map_only(Tensor, Tensor.clone, arguments)


def main_outputs(output: Any) -> list[Tensor]:
    """Of a block's tuple only the hidden states count: it may also hold its heads' weights."""
    return tensors_in(output[0] if isinstance(output, tuple | list) else output)


def parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _text_arguments(model: Any, leading: tuple[int, int]) -> dict[str, Any] | None:
    names = parameter_names(model)
    if "input_ids" not in names:
        return None
    ids = 3 + torch.arange(leading[0] * leading[1]).view(leading) % 5  # past the special tokens
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    wanted = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    if model.config.is_encoder_decoder:
        wanted["decoder_input_ids"] = ids
    return {name: value for name, value in wanted.items() if name in names}


def _block_arguments(block: nn.Module, x: Tensor) -> dict[str, Any]:
    """The hidden states, and None for whatever else it requires."""
    parameters = list(inspect.signature(type(block).forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    required = {p.name: None for p in named if p.default is p.empty}
    return required | {p.name: x for p in named[:1]}
