"""A command's ranks: Megatron's process groups and random state, and failing together."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tp_layers.models.lm.config import ranks_per_expert
from tp_layers.models.prepare import prepare_megatron
from tp_layers.recipes.errors import UserError

_Result = TypeVar("_Result")


def start_megatron(device: torch.device, tp: int, pp: int = 1, seed: int = 0, ep: int = 1) -> None:
    """Modules that import Megatron are imported only after this."""
    prepare_megatron(device.type)
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(
        tp, pp, expert_model_parallel_size=ep, expert_tensor_parallel_size=ranks_per_expert(tp, ep)
    )
    # Dropout differs between stages and data-parallel copies; Megatron offsets the TP ranks.
    stage, copy = (
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_data_parallel_rank(),
    )
    seed += 10_000 * (1 + stage + pp * copy)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def on_every_rank(action: Callable[[], Any], *errors: type[Exception]) -> list[Any]:
    """Every rank's result. A UserError, an OSError or one of `errors` is raised on all ranks."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, _outcome(action, *errors))
    if problem := next((problem for _, problem in outcomes if problem), None):
        raise UserError(problem)
    return [result for result, _ in outcomes]


def on_first_rank(action: Callable[[], _Result]) -> _Result:
    """Rank 0's result or error, on all ranks. It may outlast the default group's timeout."""
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    outcome: list[Any] = [_outcome(action) if dist.get_rank() == 0 else (None, None)]
    dist.broadcast_object_list(outcome, 0, patient, torch.device("cpu"))
    result, problem = outcome[0]
    if problem:
        raise UserError(problem)
    return result


def _outcome(action: Callable[[], Any], *errors: type[Exception]) -> tuple[Any, str | None]:
    errors += (UserError, OSError)
    try:
        return action(), None
    except errors as error:
        return None, str(error) or repr(error)
