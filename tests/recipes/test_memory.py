import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tp_layers.models.lm.build import build_model
from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes import launch, memory
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.recipe import Recipe, load_recipe
from tp_layers.recipes.train.engine import runtime_of

from ranks import on_ranks


@on_ranks(1)
def test_the_count_is_that_of_the_models_matrices():
    start_megatron(cpu := torch.device("cpu"), tp=1)
    for kind, options in {"gpt": {}, "llama": {"kv_heads": 2, "tied": False}, "lstm": {}}.items():
        shape = ModelConfig(kind, 3, 16, 4, positions=8, vocab_size=24, **options)
        model = build_model(shape, runtime_of(Recipe()), cpu, None)
        matrices = sum(p.numel() for p in model.parameters() if p.dim() == 2)
        assert memory.count_weights(shape) == matrices


def test_llama_8b_fits_24_gib_devices_only_with_its_optimizer_split():
    recipe = load_recipe("llama-8b")
    model = dataclasses.replace(recipe.model, vocab_size=128_256)
    recipe = dataclasses.replace(recipe, model=model, tp=4, recompute="full")
    assert memory.count_weights(model) == 8_030_261_248 - 65 * 4096  # published, less the norms
    device = SimpleNamespace(total_memory=24 << 30)
    with (
        mock.patch.object(launch, "best_device_type", return_value="cuda"),
        mock.patch("torch.accelerator.device_count", return_value=8),
        mock.patch("torch.cuda.get_device_properties", return_value=device),
    ):
        memory.check_training_fits(recipe, dp=4)
        with pytest.raises(UserError, match=r"on each cuda device, which has 24.0 \(33.7 for weig"):
            memory.check_training_fits(dataclasses.replace(recipe, distributed_optimizer=False), 4)
        memory.check_inference_fits(model, 1, "auto")
        with pytest.raises(UserError, match="for logits"):
            memory.check_inference_fits(model, 1, "auto", tokens=8 * 8192)


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_counts(tmp_path, monkeypatch, file):
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).write_text("12345\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=5))
    assert memory.host_memory() == 12350
