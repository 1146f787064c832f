"""Tokenizers, with `transformers` and the uncut text as the oracles."""

import json
import random
import sys
from unittest import mock

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from tp_layers.recipes.data import documents, pieces
from tp_layers.recipes.data.tokenizer import Tokenizer, load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import RunFolder

TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}<end>\n{% endfor %}"


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_an_eos_only_in_the_special_tokens_map(write_tokenizer, name):
    (folder := write_tokenizer()).joinpath("special_tokens_map.json").write_text(
        '{"eos_token": "<end>"}'
    )
    assert load_tokenizer(str(folder / name)).end == 258


def test_a_token_only_in_the_added_tokens_decoder(write_tokenizer):
    folder = write_tokenizer(added_tokens_decoder={"259": {"content": "<tool>", "special": False}})
    assert load_tokenizer(str(folder)).encode(["a<tool>b"])[0].tolist() == [97, 259, 98]


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, [{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": "x"}]],
    ids=["one", "several"],
)
def test_saving_keeps_all_of_a_tokenizer(tmp_path, write_tokenizer, template):
    named = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<pad>"}
    source = write_tokenizer(chat_template=template, additional_special_tokens=["<x>"], **named)
    (run := RunFolder(tmp_path)).save_recipe("")
    load_tokenizer(str(source)).save(run.tokenizer)
    with mock.patch.dict(sys.modules, transformers=None):  # no rank waits for its import
        ours = load_tokenizer(str(run.tokenizer))
        ours.save(tmp_path / "export")
    assert (tmp_path / "export/chat_template.jinja").exists() == (template == TEMPLATE)
    before, after = map(transformers.AutoTokenizer.from_pretrained, (source, tmp_path / "export"))
    assert after.special_tokens_map == named and after.chat_template == before.chat_template
    assert after("a<pad><x>").input_ids == before("a<pad><x>").input_ids
    assert (ours.start, ours.bos, ours.end, ours.pad) == ([256], 256, 258, before.pad_token_id)
    assert ours.chat_prompt([{"role": "user", "content": "a"}]) == [256, 97, 258, 10]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("tokenizer.json", "{}", "is not a tokenizer"),
        ("tokenizer_config.json", "[" * 100_000, "nested too deeply"),
        ("tokenizer_config.json", '{"eos_token": 5}', "transformers cannot load"),
        ("special_tokens_map.json", "[1]", "transformers cannot load"),
    ],
    ids=range(4),
)
def test_bad_files_are_refused(write_tokenizer, name, content, message):
    (folder := write_tokenizer()).joinpath(name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(folder))


def drawn(parts):
    return "".join(random.Random(0).choices(parts, k=6000))


TEXTS = {
    "words": drawn(["ab", "ba", " ", " ", "\n", "é", "e\u0301", "'s", "</s>", "1", "🙂"]),
    "no spaces": drawn("日本語の。"),
    "one word": drawn("ACGT"),
    "one letter": "a" * 6001,
    "digits": drawn("0123456789"),
}


def trained(kind):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    if kind == "llama 3":  # digits in threes, counted from the start of a number
        digits = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(False)])
        inner.normalizer = normalizers.NFC()
    elif kind == "llama 2":  # no words, and a space before each text
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.pre_tokenizer, inner.normalizer = None, normalizers.Sequence(steps)
        inner.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=200, max_token_length=12, special_tokens=["</s>"], show_progress=False
    )
    inner.train_from_iterator([text[:300] for text in TEXTS.values()], trainer)
    return inner


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(documents, "_BLOCK", 499)
    for name, value in {"_SIZE": 499, "_UNBROKEN": 1500, "_REACH": 24}.items():
        monkeypatch.setattr(pieces, name, value)


@pytest.mark.parametrize("kind", ["gpt-2", "llama 2", "llama 3"])
def test_pieces_give_the_tokens_of_the_whole_text(tmp_path, prepared, small_pieces, kind):
    (tmp_path / "a.json").write_text(json.dumps(list(TEXTS.values())))
    tokenizer = Tokenizer(inner := trained(kind), {})
    wanted = [id for text in TEXTS.values() for id in (*inner.encode(text).ids, 0)]
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        assert prepared(tmp_path / "a.json", tokenizer).tokens.tolist() == wanted
    assert max(len(text) for call in encode.call_args_list for text in call.args[0]) < 2500


def test_a_long_file_without_spaces(tmp_path, prepared):
    (tmp_path / "a.txt").write_text(text := (TEXTS["no spaces"] * 24)[:140_000], "utf-8")
    tokenizer = Tokenizer(inner := trained("gpt-2"), {})
    tokens = prepared(tmp_path / "a.txt", tokenizer).tokens
    assert tokens.tolist() == [*inner.encode(text).ids, 0]
    assert tokenizer.count_bytes(tokenizer.encode([text[:999]])[0]) == 2997


def test_text_that_cannot_be_cut_is_refused(tmp_path, prepared, small_pieces):
    (tmp_path / "a.json").write_text(json.dumps(["a" * 9000]))
    inner = tokenizers.Tokenizer(models.WordLevel({"?": 0}, "?"))  # any word is one token
    with pytest.raises(UserError, match="record 1: 1,500 characters on end cannot be cut"):
        prepared(tmp_path / "a.json", Tokenizer(inner, {}))


@pytest.mark.parametrize("kind", ["bytes", "gpt-2", "llama 2"])
def test_decoding_as_a_stream(kind):
    tokenizer = load_tokenizer(kind) if kind == "bytes" else Tokenizer(trained(kind), {})
    prompt, whole = tokenizer.encode(["日本", "日本 ab 語🙂</s> ba"])
    pending = iter(whole[len(prompt) :].tolist())
    stream = tokenizer.decode_stream(prompt.tolist(), pending)
    first = next(stream)
    assert first[0] == " " and pending.__length_hint__() > 0
    assert "日本" + first + "".join(stream) == tokenizer.decode(whole)


def test_a_stream_that_ends_inside_a_character():
    assert list(load_tokenizer("bytes").decode_stream([], "aéé".encode()[:-1])) == [*"aé\ufffd"]
