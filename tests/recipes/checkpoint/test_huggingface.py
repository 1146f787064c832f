"""Models in from Hugging Face and out again, with `transformers` as the oracle."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tp_layers.recipes.checkpoint import export
from tp_layers.recipes.checkpoint.saved_model import open_model
from tp_layers.recipes.commands import Export
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.inference import load_model

from commands import SMALL, run
from ranks import run_ranks

TEXT = "Tensor parallelism splits each layer, and déjà vu splits hairs."


def our_logits(name, tokens):
    model = load_model(open_model(name), torch.device("cpu"))
    with torch.no_grad():
        return model(torch.tensor([tokens]), runtime_gather_output=True)[
            0, :, : model.shape.vocab_size
        ].numpy()


def check_logits(ours, theirs, ranks):
    tokens = transformers.AutoTokenizer.from_pretrained(theirs)(TEXT).input_ids[:16]
    model = transformers.AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32)
    got = run_ranks(ranks, our_logits, fresh=True, name=str(ours), tokens=tokens)[0]
    torch.testing.assert_close(
        torch.from_numpy(got), model(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-4
    )
    return model


def available(name):
    try:
        open_model(name)
    except UserError as error:
        pytest.skip(str(error))
    return name


@pytest.mark.parametrize(
    "name, ranks", [("distilbert/distilgpt2", 2), ("HuggingFaceTB/SmolLM2-135M-Instruct", 3)]
)
def test_pretrained_models(name, ranks):
    model = check_logits(available(name), name, ranks)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    wanted = model.generate(
        **tokenizer(TEXT, return_tensors="pt"), max_new_tokens=8, do_sample=False
    )
    got = run("generate", name, "--tokens 8 --temperature 0 --prompt", [TEXT], ranks=ranks).ok()
    assert got == tokenizer.decode(wanted[0], skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    "recipe",
    [
        "gpt-tiny",
        "gpt-tiny --model.bias --model.gelu tanh --model.no-tied",
        "llama-tiny --model.no-tied --model.bias --model.rope-scaling 8 --model.head-size 16",
    ],
)
def test_export_and_import_again(tmp_path, recipe):
    run("train", recipe, SMALL, "--tp 2 --steps 30 --lr 0.01 --out", tmp_path, ranks=2).ok()
    with mock.patch.object(export, "_SHARD_BYTES", 50_000 if "llama" in recipe else 1 << 30):
        export.export(Export(str(tmp_path)))
    exported = tmp_path / "export"
    assert (exported / "model.safetensors.index.json").exists() == ("llama" in recipe)
    check_logits(tmp_path, exported, ranks=2)
    model = check_logits(exported, exported, ranks=1)

    ids = list(b"The context is ")
    for _ in range(6):  # runs past the 16 positions, so the window slides
        ids.append(model(torch.tensor([ids[-16:]])).logits[0, -1].argmax().item())
    assert (
        run("generate", tmp_path, "--tokens 6 --temperature 0 --prompt", ["The context is "]).ok()
        == bytes(ids).decode() + "\n"
    )

    (text := tmp_path / "text.txt").write_text(TEXT[:16])
    tokens = torch.tensor([list(text.read_bytes())])
    scores = json.loads(run("eval", exported, "--data", text).ok())
    assert scores["loss"] == pytest.approx(model(tokens, labels=tokens).loss.item(), abs=1e-4)


def test_an_exported_lstm_is_an_nn_lstm(tmp_path):
    run("train lstm-tiny", SMALL, "--tp 2 --steps 60 --lr 0.02 --out", tmp_path, ranks=2).ok()
    run("export", tmp_path).ok()
    lstm, whole = torch.nn.LSTM(32, 32, 2), load_file(tmp_path / "export/model.safetensors")
    lstm.load_state_dict(load_file(tmp_path / "export/lstm.safetensors"))
    ids = list(b"The ")
    for _ in range(9):
        y = lstm(whole["embedding.weight"][ids])[0][-1]
        ids.append((whole["head.weight"] @ y + whole["head.bias"]).argmax().item())
    assert (
        run("generate", tmp_path, "--tokens 9 --temperature 0 --prompt", ["The "], ranks=3).ok()
        == bytes(ids).decode() + "\n"
    )
    assert "is not empty" in run("export", tmp_path).error()


def test_fine_tuning_starts_from_the_pretrained_loss(tmp_path):
    name = available("distilbert/distilgpt2")
    options = "--tp 2 --steps 1 --context 16 --batch 2 --eval-batches 1 --sample-tokens 0"
    run("train gpt-tiny --init-from", name, options, "--out", tmp_path, ranks=2).ok()
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["val_loss"] < 6  # at random: 10.8
