import numpy as np
import pytest
import torch
import torch.distributed as dist

from tp_layers.models.lm.build import build_model
from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes.data.batches import IGNORED, Batch
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.recipe import Recipe
from tp_layers.recipes.train.engine import Engine, runtime_of

from ranks import on_ranks

CPU = torch.device("cpu")
SHAPE = ModelConfig("llama", 1, 16, 2, positions=6, vocab_size=16)


def model_of(recipe):
    return build_model(recipe.model, runtime_of(recipe), CPU, weights=0)


@pytest.mark.parametrize("is_split", [False, True])
@on_ranks(3)
def test_every_label_weighs_the_same_wherever_it_falls(is_split):
    """One micro-batch has no label, and the last copy has none at all."""
    start_megatron(CPU, tp=1)
    batch = Batch.of(np.random.RandomState(0).randint(16, size=(6, 7)), continues=False)
    for row, count in enumerate([6, 1, 0, 3, 0, 0]):
        batch.labels[row, : 6 - count] = IGNORED
    recipe = Recipe(SHAPE, batch=6, micro_batch=1, clip=0.0, distributed_optimizer=is_split)
    engine, plain = Engine(model_of(recipe), recipe), model_of(recipe)
    for module in plain.modules():
        module.gradient_accumulation_fusion = False  # it has no DDP to accumulate into
    logits, labels = plain(torch.from_numpy(batch.tokens)), torch.from_numpy(batch.labels)
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, ignore_index=IGNORED)
    loss.backward()

    assert engine.step(1, batch).loss == pytest.approx(loss.item())
    masters = engine.masters()
    for ours, theirs in zip(engine.model.parameters(), plain.parameters(), strict=True):
        if ours in masters:
            master, start = masters[ours]
            wanted = theirs.grad.flatten()[start : start + master.numel()]
            torch.testing.assert_close(master.grad.flatten(), wanted)

    moments = torch.tensor(
        sum(state["exp_avg"].numel() for state in engine.adams[0].state.values())
    )
    dist.all_reduce(moments)
    assert moments == sum(p.numel() for p in plain.parameters()) * (1 if is_split else 3)
