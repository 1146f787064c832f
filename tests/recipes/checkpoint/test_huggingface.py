"""Models in from Hugging Face and out again, with `transformers` as the oracle."""

import json
import os
import shutil
import stat
from unittest import mock

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file

from tp_layers.recipes.checkpoint import export
from tp_layers.recipes.checkpoint.saved_model import open_model
from tp_layers.recipes.commands import Export
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.inference import load_model
from tp_layers.recipes.parallel import start_megatron

from commands import SMALL, metrics, run
from pretrained import edit_json, their_model, write_model, write_tokenizer
from ranks import run_ranks, slow

TEXT = "Tensor parallelism splits each layer, and déjà vu splits hairs."
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
BOOKKEEPING = ("_name_or_path", "architectures")


def our_logits(saved, tokens):
    start_megatron(torch.device("cpu"), dist.get_world_size())
    model = load_model(saved, torch.device("cpu"))
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), runtime_gather_output=True)
    return [logits[0, :, : model.shape.vocab_size].numpy()]


def check_logits(ours, theirs, ranks):
    tokens = transformers.AutoTokenizer.from_pretrained(theirs)(TEXT).input_ids[:16]
    model = their_model(theirs)
    (got,) = run_ranks(ranks, our_logits, saved=open_model(str(ours)), tokens=tokens)[0]
    torch.testing.assert_close(
        torch.from_numpy(got), model(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-4
    )
    return model


def train(recipe, options, out):
    (text := out / "corpus.txt").write_text("The context is all that a model sees. " * 20)
    run("train", recipe, SMALL, options, "--tp 2 --data", text, "--out", out, ranks=2).ok()


def available(name):
    """It asks the Hub's own client, so that no fault of ours can cause a skip."""
    try:
        for file in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(name, file)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"the Hugging Face Hub is out of reach: {error}")
    return name


@pytest.mark.parametrize(
    "name, ranks, chat",
    [slow("distilbert/distilgpt2", 2, False), ("HuggingFaceTB/SmolLM2-135M-Instruct", 3, True)],
)
def test_pretrained_models(name, ranks, chat):
    model = check_logits(available(name), name, ranks)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(TEXT, return_tensors="pt")
    if chat:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": TEXT}], add_generation_prompt=True, return_tensors="pt"
        )
    wanted = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    wanted = wanted[inputs["input_ids"].shape[1] :] if chat else wanted
    flags = "--chat" * chat, "--tokens 8 --temperature 0 --prompt", [TEXT]
    got = run("generate", name, *flags, ranks=1 if chat else ranks).ok()
    assert got == tokenizer.decode(wanted, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    "recipe",
    [
        "gpt-tiny",
        "gpt-tiny --model.bias --model.gelu tanh --model.no-tied",
        "llama-tiny --model.no-tied --model.bias --model.rope-scaling 8 --model.head-size 16",
        "moe-tiny --ep 2",
    ],
)
def test_export_and_import_again(tmp_path, recipe):
    train(recipe, "--steps 8 --lr 0.02", tmp_path)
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
    train("lstm-tiny", "--steps 25 --lr 0.05", tmp_path)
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


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A bf16 Mistral, and a run that has trained it on one conversation at a tiny rate."""
    base, out = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("tuned") / "run"
    settings = {"sliding_window": None, "num_key_value_heads": 1, "pad_token_id": 258}
    write_tokenizer(write_model(base, "mistral", torch.bfloat16, **settings, eos_token_id=[257, 9]))
    edit_json(base / "generation_config.json", do_sample=True, top_p=0.9)
    (data := out.with_name("chat.jsonl")).write_text(f"{json.dumps({'messages': CHAT})}\n" * 20)
    options = "--tp 2 --steps 1 --lr 1e-9 --context 32 --batch 2 --sample-tokens 0 --data"
    run("train gpt-tiny --init-from", base, options, data, "--out", out, ranks=2).ok()
    return base, out


def test_fine_tuning_starts_from_the_pretrained_loss(tuned):
    base, out = tuned
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    labels = ids.clone()
    labels[:, : -len("Hello") - 1] = -100
    wanted = their_model(base)(ids, labels=labels).loss.item()
    assert metrics(out, "loss", "val_loss") == pytest.approx([wanted] * 2, abs=1e-4)


def test_export_gives_back_all_that_the_model_came_with(tuned, tmp_path):
    base, out = tuned
    moved = shutil.copytree(out / "checkpoints/step-00000001", tmp_path / "moved")
    export.export(Export(str(moved), str(exported := tmp_path / "exported")))

    def loaded(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        config = {k: v for k, v in model.config.to_dict().items() if k not in BOOKKEEPING}
        return model, config, tokenizer.special_tokens_map, tokenizer.chat_template

    (before, *settings), (after, *kept) = loaded(base), loaded(exported)
    assert kept == settings and type(after) is transformers.MistralForCausalLM
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert after.dtype == torch.bfloat16 and (exported / "chat_template.jinja").exists()
    before.generation_config.eos_token_id = [257, 9, 258]  # it has learnt to end its turn
    assert after.generation_config == before.generation_config

    export.export(Export(str(out), str(tmp_path / "exact"), "fp32"))
    assert loaded(tmp_path / "exact")[0].dtype == torch.float32


def test_another_vocabulary_takes_none_of_the_models_token_ids(tuned):
    saved = open_model(str(tuned[0]))
    assert saved.origin_for(str(tuned[1] / "tokenizer")).endings == [257, 9]
    other = saved.origin_for("bytes")
    assert (other.endings, other.token_ids, other.sampling["top_p"]) == ([], {}, 0.9)


@pytest.mark.parametrize("step", ["save_file", "sync", "shutil.copymode"])
def test_a_failed_export_leaves_nothing_and_a_killed_one_blocks_nothing(tuned, tmp_path, step):
    command = Export(str(tuned[1]), str(tmp_path))
    full = mock.patch(f"{export.__name__}.{step}", side_effect=OSError("No space left on device"))
    with full, pytest.raises(UserError, match=r"cannot write .*No space left"):
        export.export(command)
    assert not list(tmp_path.iterdir())

    (stale := tmp_path / ".export.partial/files").mkdir(parents=True)
    (stale / "model-00001.safetensors").write_text("half")
    umask = os.umask(0o027)
    try:
        export.export(command)
    finally:
        os.umask(umask)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert set(modes.values()) == {0o640}
    assert [name for name in modes if name.startswith("model")] == ["model.safetensors"]


def test_two_exports_do_not_mix(tuned, tmp_path):
    with export._staged(tmp_path) as folder:
        (folder / "config.json").touch()
        with pytest.raises(UserError, match="another export is writing"):
            export.export(Export(str(tuned[1]), str(tmp_path)))
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]
