import functools
import json
import math

import pytest
import torch
from torch import nn

from tp_layers.models.lm.build import build_model
from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.language_model import Runtime
from tp_layers.recipes.checkpoint.saved_model import open_model
from tp_layers.recipes.data import corpus
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.recipe import load_recipe
from tp_layers.recipes.run_folder import RunFolder

from commands import BRIEF, metrics, run, shell
from ranks import on_ranks


def curve(out, *arguments, ranks=1):
    run("train", *arguments, "--out", out, ranks=ranks).ok()
    return metrics(out, "loss", "grad_norm")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The folder of a preset's six steps on one rank, which is trained only once."""

    @functools.cache
    def folder(preset):
        out = tmp_path_factory.mktemp(preset)
        curve(out, preset, BRIEF, "--steps 6 --tensorboard")
        return out

    return folder


def test_gpt_tiny_as_a_user_runs_it(tmp_path):
    common = "gpt-tiny --steps 20 --batch 4 --val-fraction 0.001 --eval-batches 1 --sample-tokens"
    result = shell("train", common, "20 --tp 2 --use-coc", cwd=tmp_path)
    assert "backend shm" in result.ok() and "sample:" in result.out and "Warning" not in result.err
    out = tmp_path / "runs/gpt-tiny"
    rows = metrics(out)
    assert [row["step"] for row in rows] == list(range(1, 21)) and (out / "loss.png").exists()
    assert rows[-1].keys() == {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens_per_s",
        "counted_tokens",
        "backend",
        "val_loss",
    }
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.5 and rows[-1]["backend"] == "shm"
    fused = pytest.approx(metrics(out, "loss", "grad_norm"), abs=1e-4)
    assert curve(tmp_path / "stock", common, "0 --tp 2 --no-use-coc", ranks=2) == fused
    assert metrics(tmp_path / "stock", "backend") == [None] * 20
    assert curve(tmp_path / "alone", common, "0") == fused


@pytest.mark.parametrize(
    "preset, layouts",
    [
        (
            "gpt-tiny",
            {
                "--tp 2 --pp 2 --micro-batch 2": 4,
                "--tp 2 --no-sequence-parallel --recompute full": 2,
                "--pp 2 --micro-batch 1 --distributed-optimizer": 4,
            },
        ),
        (
            "llama-tiny",
            {"--tp 2 --micro-batch 1 --recompute selective": 4, "--pp 2 --no-use-coc": 2},
        ),
        (
            "lstm-tiny",
            {
                "--tp 2 --micro-batch 1": 4,
                "--tp 3 --no-sequence-parallel": 3,
                "--tp 2 --no-use-coc": 2,
            },
        ),
    ],
)
def test_every_layout_trains_the_same_model(tmp_path, alone, preset, layouts):
    wanted = metrics(alone(preset), "loss", "grad_norm")
    for layout, ranks in layouts.items():
        got = curve(tmp_path / layout, preset, BRIEF, "--steps 6", layout, ranks=ranks)
        assert got == pytest.approx(wanted, abs=1e-4), layout
        assert metrics(tmp_path / layout)[-1]["val_loss"] == pytest.approx(
            metrics(alone(preset))[-1]["val_loss"], abs=1e-4
        )


@pytest.mark.parametrize("preset", ["llama-tiny", "lstm-tiny"])
def test_training_in_fewer_bits_follows_fp32(tmp_path, preset):
    def losses(flag):
        return curve(tmp_path / flag, preset, BRIEF, "--steps 8 --tp 2", flag, ranks=2)[::2]

    exact = losses("--dtype fp32")
    for flag in ("--dtype bf16", "--dtype fp16", "--coc-compress int8 --coc-backend pipeline"):
        rounded = losses(flag)
        assert rounded == pytest.approx(exact, abs=0.05), flag
        assert rounded != pytest.approx(exact, abs=2e-6), flag  # more than another order of sums


def test_fp16_skips_the_steps_that_overflow(tmp_path):
    start_high = (
        "from tp_layers.recipes.train import engine; stock = engine.OptimizerConfig\n"
        "engine.OptimizerConfig = lambda **k: stock(**k | {'initial_loss_scale': 2.0**24})"
    )
    run(
        "train gpt-tiny",
        BRIEF,
        "--steps 14 --tp 2 --dtype fp16 --out",
        tmp_path,
        ranks=2,
        prepare=start_high,
    ).ok()
    norms = metrics(tmp_path, "grad_norm")
    assert norms[0] is None and norms[-1] > 0


def test_the_lstm_recipe_follows_a_plain_torch_model(tmp_path):
    common = "lstm-tiny --model.width 48 --context 16 --batch 4 --sample-tokens 0 "
    common += "--decay constant --warmup 0"
    curve(tmp_path / "start", common, "--steps 1 --lr 0")
    curve(tmp_path / "ours", common, "--steps 50 --tp 2", ranks=2)
    folder = RunFolder(tmp_path / "ours")
    recipe, initial = load_recipe(str(folder.recipe)), open_model(str(tmp_path / "start")).weights()
    model = nn.ModuleDict(
        {"embedding": nn.Embedding(256, 48), "lstm": nn.LSTM(48, 48, 2), "head": nn.Linear(48, 256)}
    )
    model.load_state_dict({name: initial(name).whole() for name in model.state_dict()})
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((2, recipe.weight_decay), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, recipe.lr, (recipe.beta1, recipe.beta2))
    text = corpus.open_corpus(folder.tokens, load_tokenizer("bytes"))
    batches, state, losses = text.split(recipe)[0].training_batches(recipe), None, []
    for step in range(1, 51):
        tokens, labels = (torch.from_numpy(part).T for part in batches(step)[:2])
        y, state = model["lstm"](model["embedding"](tokens), state)
        loss = nn.functional.cross_entropy(model["head"](y).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimizer.step()
        state = tuple(part.detach() for part in state)
        losses.append(loss.item())
    assert metrics(folder.path, "loss") == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt", "lstm"])
@on_ranks(2)
def test_vocabulary_padding_never_counts(kind):
    start_megatron(torch.device("cpu"), tp=2)
    config = ModelConfig(kind, 1, 8, 2, positions=4, vocab_size=5)  # all of rank 1 is padding
    model = build_model(config, Runtime(sequence_parallel=False), torch.device("cpu"), weights=0)
    for parameter in model.parameters():
        parameter.data.zero_()
    tokens = torch.tensor([[0, 4, 2, 1]])
    losses = model(tokens, tokens, None)[0] if kind == "lstm" else model(tokens, tokens)
    assert losses.flatten().tolist() == pytest.approx([math.log(5)] * 4)
    with torch.no_grad():
        assert model.eval().next_logits(tokens[0], None)[0].shape == (5,)


def test_a_non_finite_loss_stops_the_run_and_names_the_step(tmp_path):
    result = run("train gpt-tiny", BRIEF, "--tp 2 --lr 1e30 --steps 9 --out", tmp_path, ranks=2)
    assert (
        "non-finite" in result.error() and f"at step {len(metrics(tmp_path)) + 1}" in result.error()
    )


def test_eval_reproduces_the_validation_loss_and_tensorboard_has_it(alone):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = alone("gpt-tiny")
    val_loss = metrics(out)[-1]["val_loss"]
    scores = json.loads(run("eval", out, ranks=2).ok())
    assert scores["loss"] == pytest.approx(val_loss, abs=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(math.log2(scores["perplexity"]))
    (event,) = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("val_loss")
    assert (event.step, event.value) == (6, pytest.approx(val_loss))


def test_experts_train_alike_at_any_layout_and_log_their_load(tmp_path):
    common = "moe-tiny", BRIEF, "--steps 4 --sample-tokens 3"
    wanted = curve(tmp_path / "alone", *common, "--no-use-coc")
    got = curve(tmp_path / "ours", *common, "--tp 2 --ep 2 --recompute full", ranks=2)
    assert got == pytest.approx(wanted, abs=1e-4)
    rows = [metrics(tmp_path / name)[-1] for name in ("alone", "ours")]
    load = torch.tensor(rows[1]["expert_load"])
    assert load.shape == (2, 8) and load.mean() == pytest.approx(1, abs=1e-3)
    assert rows[1]["busiest_expert"] == pytest.approx(load.max()) and load.max() > 1
    assert rows[0]["expert_load"] == rows[1]["expert_load"]
