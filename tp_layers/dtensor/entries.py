"""What happens when a program calls the model, or a part of it."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_layers.dtensor import batches, randomness
from tp_layers.dtensor.audit import Auditor
from tp_layers.dtensor.call import Call, Calls, is_requested
from tp_layers.dtensor.survey import Findings, mark_unit, survey
from tp_layers.dtensor.wrapping import Method, wrap
from tp_layers.groups import group_of


class Entries:
    """Of one model. `adopt` shards what has been put into it since `parallelize`."""

    def __init__(
        self,
        calls: Calls,
        mesh: DeviceMesh,
        auditor: Auditor,
        adopt: Callable[[nn.Module, str], None],
        coupled: tuple[str, ...],
    ) -> None:
        self.calls = calls
        self.group = group_of(mesh)
        self.mesh = mesh
        self.device_type = mesh.device_type
        self.auditor = auditor
        self.adopt = adopt
        self.attentions: dict[str, str | None] = {}  # that each model had when it was analysed
        self.coupled = coupled  # they hand each other their heads, so all are gathered or none

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as the wrappers that refer to it are

    def add_model(self, model: nn.Module, name: str) -> None:
        """The model, or one inside it that takes a whole batch, such as its decoder."""
        parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
        names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]

        def forward(inner: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.calls.in_forward:
                return inner(module, *args, **kwargs)
            arguments = dict(kwargs)
            for index, value in enumerate(args):
                arguments[names[index] if index < len(names) else f"argument {index}"] = value
            return self._call(module, name, arguments, lambda: inner(module, *args, **kwargs))

        self.attentions[name] = _attention_of(model)
        vars(model)["_tp_entries"] = self, name
        wrap(model, forward)

    def add_unit(self, unit: nn.Module, name: str) -> None:
        """An attention or MLP, for programs that call it or its block by themselves."""

        def forward(inner: Method, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.calls.current is None:
                gathered = Findings(*_survey(module, False)).gathered
                if len(gathered) > 0:
                    call = Call(True, gathered, True)
                    return self.calls.run(call, lambda: inner(module, *args, **kwargs))
            return inner(module, *args, **kwargs)

        mark_unit(unit, name)
        wrap(unit, forward)

    def _call(
        self, model: nn.Module, name: str, arguments: dict[str, Any], forward: Callable[[], Any]
    ) -> Any:
        gathers_all = is_requested("output_attentions", model, arguments)
        gathers_all = gathers_all or _attention_of(model) not in (None, self.attentions[name])
        found = Findings(*_survey(model, gathers_all))
        if found.has_newcomers:
            self.adopt(model, name)
            found = Findings(*_survey(model, gathers_all))
        gathered = (self.coupled or found.gathered) if len(found.gathered) > 0 else ()
        mode = found.whole_tokens, gathered, found.whole_logits
        call = Call(*mode)
        if self.group.size == 1:
            return self.calls.run(call, forward)
        self._check_batch(model, {**arguments, batches.HOOKS: mode})
        kind = mode, found.classes
        return self.calls.run(call, lambda: self.auditor.run(model, arguments, kind, forward))

    def _check_batch(self, model: nn.Module, arguments: dict[str, Any]) -> None:
        device = torch.device(self.device_type)
        compared = {**arguments, "model.training": model.training}
        if self.calls.seeds_dropout and model.training:
            compared[batches.SEED] = randomness.start_call(self.group.rank, device)
        is_first = not torch.compiler.is_compiling() and not self.auditor.passed
        batches.check(compared, self.auditor.head_sizes, device, self.group, is_first)


def _attention_of(model: nn.Module) -> str | None:
    """The name of an attention function that the program has registered with transformers."""
    name = getattr(getattr(model, "config", None), "_attn_implementation", None)
    is_stock = name is None or name.startswith(("eager", "sdpa", "flash", "flex", "paged"))
    return None if is_stock else name


def outermost_entry(model: nn.Module) -> tuple[nn.Module, Entries, str] | None:
    """The parallelized model that this is or holds, with its name in the plan."""
    for module in model.modules():
        if "_tp_entries" in vars(module):
            entries, name = vars(module)["_tp_entries"]
            return module, entries, name
    return None


@torch.compiler.assume_constant_result  # the compiler, too, sees only the hooks that it finds
def _survey(model: nn.Module, gather_all: bool) -> tuple[Any, ...]:
    return tuple(survey(model, gather_all))
