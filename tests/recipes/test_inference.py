"""generate and eval, with `transformers` as the oracle."""

import json
import shutil

import pytest
import torch

from tp_layers.recipes import inference
from tp_layers.recipes.checkpoint.origin import Origin
from tp_layers.recipes.commands import Generate
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.sampling import Sampling

from commands import SMALL, run
from pretrained import edit_json, their_model, write_model, write_tokenizer

PROMPT = "Déjà"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("qwen3"), "qwen3", num_key_value_heads=1)
    return folder, write_tokenizer(folder)


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "model")


def greedy(folder, ids, count=12):
    out = their_model(folder).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return out[0, len(ids) :].tolist()


@pytest.mark.parametrize(
    "sampling, wanted",
    [
        (Sampling(temperature=1), [8, 4, 2, 1]),
        (Sampling(temperature=0.5), [64, 16, 4, 1]),
        (Sampling(temperature=0), [1, 0, 0, 0]),
        (Sampling(temperature=1, top_k=3), [8, 4, 2, 0]),
        (Sampling(temperature=1, top_p=0.7), [8, 4, 0, 0]),
        (Sampling(temperature=1, top_k=2, top_p=0.6), [1, 0, 0, 0]),
        (Sampling(repetition_penalty=3, temperature=1), [2, 4, 2, 1]),
    ],
)
def test_the_chances(sampling, wanted):
    logits = torch.tensor([8.0, 4, 2, 1]).log()
    torch.testing.assert_close(
        sampling.probabilities(logits, [0]), torch.tensor(wanted) / sum(wanted)
    )


@pytest.mark.parametrize(
    "generation, sampling",
    [
        ({}, Sampling(1, 0.8, 0, 1)),
        ({"do_sample": True, "top_k": None}, Sampling(1, 1, 0, 1)),
        ({"do_sample": False, "temperature": 0.6}, Sampling(1, 0, 0, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, Sampling(1, 0.6, 0, 0.9)),
    ],
)
def test_the_defaults_are_the_models(generation, sampling):
    assert Sampling(**Origin(generation=generation).sampling) == sampling


def test_generate_follows_the_generation_config_and_stops_at_any_of_its_endings(made, folder):
    settings, ids = folder / "generation_config.json", list(PROMPT.encode())
    plain = greedy(folder, ids)
    edit_json(settings, repetition_penalty=3.0)
    last = greedy(folder, ids)[-3]
    edit_json(settings, eos_token_id=[257, last, 258], do_sample=True, top_k=1)
    wanted = greedy(folder, ids)[:-1]
    assert len(wanted) < 10 and wanted != plain[: len(wanted)]
    edit_json(settings, num_beams=4, length_penalty=1.0)
    result = run("generate", folder, "--tokens 12 --prompt", PROMPT, ranks=2)
    assert result.ok() == made[1].decode(ids + wanted, skip_special_tokens=True) + "\n"
    assert result.err.count("does not apply the model's num_beams\n") == 1


def test_chat_goes_through_the_template_and_is_printed_as_it_is_drawn(made, folder):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": PROMPT}]
    ids = made[1].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = greedy(folder, ids, 26)
    # A mark on the same descriptor before each token, which also bypasses Python's buffer. The
    # cache starts small, so that it has to grow.
    prepare = """if True:
        import os
        from tp_layers.models.lm import transformer
        transformer._FIRST_CACHE, step = 1, transformer.Transformer.next_logits
        transformer.Transformer.next_logits = lambda *a: os.write(1, b"<step>") and step(*a)"""
    line = "--tokens 26 --top-p 0 --chat --system", ["Be brief"], "--prompt", PROMPT
    steps = run("generate", folder, *line, prepare=prepare).ok().split("<step>")[1:]
    assert "".join(steps) == made[1].decode(answer, skip_special_tokens=True) + "\n"
    ascii = [(token, text) for token, text in zip(answer, steps, strict=True) if 32 < token < 127]
    assert ascii and all(chr(token) in text for token, text in ascii)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"top_p": 1.5}, "--top-p must be between 0 and 1, got 1.5"),
        ({"top_k": -1}, "--top-k must be at least 0"),
        ({"temperature": float("nan")}, "--temperature must be at least 0"),
        ({"repetition_penalty": 0.0}, "--repetition-penalty must be above 0"),
        ({"system": "Be brief"}, "--system needs --chat"),
        ({"chat": True}, "--chat needs the user's message"),
        ({"tp": -2}, "--tp cannot be negative"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(made, flags, message):
    with pytest.raises(UserError, match=message):
        inference.generate(Generate(str(made[0]), **flags))


def test_past_its_positions_a_model_sees_only_the_latest_tokens(tmp_path):
    tokenizer = write_tokenizer(
        write_model(tmp_path, "gpt2", n_positions=8, tie_word_embeddings=False)
    )
    model, ids = their_model(tmp_path), list(PROMPT.encode())
    for _ in range(12):
        ids.append(model(torch.tensor([ids[-8:]])).logits[0, -1].argmax().item())
    assert len(set(ids[-10:])) > 2  # or a wrong position would not show
    got = run("generate", tmp_path, "--tokens 12 --temperature 0 --prompt", PROMPT).ok()
    assert got == tokenizer.decode(ids, skip_special_tokens=True) + "\n"


def test_a_bad_default_is_blamed_on_the_model(folder):
    edit_json(folder / "generation_config.json", top_p=90)
    with pytest.raises(UserError, match="got 90 from the model's generation config"):
        inference.generate(Generate(str(folder)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with checkpoints of steps 1 and 2."""
    out = tmp_path_factory.mktemp("trained")
    (text := out / "text.txt").write_text("Tensor parallelism splits each layer. " * 15)
    run(
        "train llama-tiny", SMALL, "--steps 2 --save-every 1 --data", text, "--out", out / "run"
    ).ok()
    return out / "run"


def test_a_live_run_keeps_the_checkpoint_that_is_being_read(trained, tmp_path):
    live = shutil.copytree(trained, tmp_path / "run")
    wanted = json.loads((live / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
    first, second = sorted((live / "checkpoints").iterdir())
    # Rank 1 has looked too early for step 2. Then, as ranks start, a newer step prunes both.
    prepare = f"""if True:
        import os, shutil, torch.distributed as dist
        from pathlib import Path
        from tp_layers.recipes import inference
        from tp_layers.recipes.checkpoint.pruning import prune
        from tp_layers.recipes.run_folder import RunFolder
        run = RunFolder(Path({str(live)!r}))
        open_model, start = inference.open_model, inference.start_megatron
        if os.environ["RANK"] == "1":
            inference.open_model = lambda name: open_model({str(first)!r})
        def prune_then_start(*arguments):
            dist.barrier()
            if dist.get_rank() == 0:
                shutil.copytree({str(first)!r}, run.checkpoint(3))
                prune(run, keep=1)
            start(*arguments)
        inference.start_megatron = prune_then_start"""
    scores = json.loads(run("eval", live, ranks=2, prepare=prepare).ok())
    assert second.exists() and scores["loss"] == pytest.approx(wanted, abs=1e-5)


def test_eval_notices_one_changed_token(trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "run")
    (text := tmp_path / "text.txt").write_text(
        (trained.parent / "text.txt").read_text()[:-3] + "s. "
    )
    for file in copy.glob("tokens.*"):
        file.unlink()
    run("prepare", text, "--out", copy / "tokens").ok()
    assert "does not hold the tokens that" in run("eval", copy, ranks=2).error()
