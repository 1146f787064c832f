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
    ) -> None:
        self.calls = calls
        self.group = group_of(mesh)
        self.device_type = mesh.device_type
        self.auditor = auditor
        self.adopt = adopt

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
        wants_attentions = is_requested("output_attentions", model, arguments)
        found = Findings(*_survey(model, wants_attentions))
        if found.has_newcomers:
            self.adopt(model, name)
            found = Findings(*_survey(model, wants_attentions))
        mode = found.whole_tokens, found.gathered, found.whole_logits
        call = Call(*mode)
        if self.group.size == 1:
            return self.calls.run(call, forward)
        self._check_batch(model, {**arguments, batches.HOOKS: mode})
        kind = mode, found.classes
        return self.calls.run(call, lambda: self.auditor.run(model, arguments, kind, forward))

    def _check_batch(self, model: nn.Module, arguments: dict[str, Any]) -> None:
        device = torch.device(self.device_type)
        compared = {**arguments, "model.training": model.training}
        if self.auditor.seeds_dropout and model.training:
            compared[batches.SEED] = randomness.start_call(self.group.rank, device)
        is_first = not torch.compiler.is_compiling() and not self.auditor.passed
        batches.check(compared, self.auditor.head_sizes, device, self.group, is_first)


@torch.compiler.assume_constant_result  # the compiler, too, sees only the hooks that it finds
def _survey(model: nn.Module, gather_all: bool) -> tuple[Any, ...]:
    return tuple(survey(model, gather_all))
