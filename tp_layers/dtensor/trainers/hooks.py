"""Where transformers, accelerate and peft first meet a parallelized model.

Each hook leaves any other model to the stock code, and none imports its library.
"""

import functools
from typing import Any

from torch import nn

from tp_layers.dtensor import lora
from tp_layers.dtensor.entries import outermost_entry
from tp_layers.dtensor.trainers import streams
from tp_layers.dtensor.trainers.accelerator import OneProcessEach
from tp_layers.dtensor.trainers.trainer import adapt
from tp_layers.kernels.import_hooks import after_import


@functools.cache
def install() -> None:
    after_import("transformers.trainer", _hook_trainer)
    after_import("accelerate.accelerator", _hook_accelerator)
    after_import("accelerate.data_loader", streams.deal_to_replicas)
    after_import("peft.tuners.lora.layer", _hook_lora)


def _is_parallelized(model: object) -> bool:
    return isinstance(model, nn.Module) and outermost_entry(model) is not None


def _hook_lora(library: Any) -> None:
    lora.keep_shapes_whole(library)
    lora.refuse_starts_from_shards(library)


def _hook_trainer(library: Any) -> None:
    stock = library.Trainer.create_accelerator_and_postprocess

    @functools.wraps(stock)
    def create_accelerator(trainer: Any) -> None:
        if _is_parallelized(getattr(trainer, "model", None)):
            adapt(trainer, stock)
        else:
            stock(trainer)

    library.Trainer.create_accelerator_and_postprocess = create_accelerator


def _hook_accelerator(library: Any) -> None:
    stock = library.Accelerator.prepare_model

    @functools.wraps(stock)
    def prepare_model(accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_parallelized(model) and not isinstance(accelerator, OneProcessEach):
            raise ValueError(
                "accelerate would train this model as a replica in every process, but "
                "`parallelize` has sharded it over them. Keep the model, its optimizer and its "
                "data loader out of `accelerator.prepare`, and give its ranks the same batches; "
                "or parallelize it first, and then pass it to transformers' Trainer as `model=`, "
                "not through `model_init=`"
            )
        return stock(accelerator, model, *args, **kwargs)

    library.Accelerator.prepare_model = prepare_model
