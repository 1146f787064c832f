"""Conversations: which tokens count, and the loss against that of `transformers`."""

import json
import math
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from tp_layers.recipes.checkpoint.export import export
from tp_layers.recipes.commands import Export
from tp_layers.recipes.data import conversations, corpus
from tp_layers.recipes.data.batches import IGNORED
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe

from commands import SMALL, metrics, run
from pretrained import their_model


def template(assistant="{{ m.content }}<end>", user="{{ m.content }}<end>", prompt="", after=""):
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{user}{{% endif %}}"
        "{{ '\\n' }}{% endfor %}"
        f"{{% if add_generation_prompt %}}assistant: {prompt}{{% endif %}}{after}"
    )


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]


PLAIN, MARKED = template(), template("{% generation %}{{ m.content }}<end>{% endgeneration %}")
ANSWERS = "yes<end>|why/ né <end>"
TEMPLATES = {  # and what counts of chat("yes", "yes", "user: no", "why/ né ")
    "plain": (PLAIN, ANSWERS),
    "with markers": (MARKED, ANSWERS),
    "markers decide": (
        template("{{ m.content }}{% generation %}!<end>{% endgeneration %}"),
        "!<end>|!<end>",
    ),
    "markers leave out the end": (
        template("{% generation %}{{ m.content }}{% endgeneration %}<end>"),
        ANSWERS,
    ),
    "trims": (template("{{ m.content | trim }} </s>"), "yes </s>|why/ né </s>"),
    "has no end token": (
        template("{{ m.content }}", "{{ m.content }}"),
        "yes\n</s>|why/ né \n</s>",
    ),
    "always ends with a header": (template(after="next: "), ANSWERS),
    "prompts with more than it keeps": (template(prompt="think: "), ANSWERS),
    "drops earlier reasoning": (
        template("{{ '[' + m.content if loop.last else m.content | upper }}<end>"),
        "YES<end>|[why/ né <end>",
    ),
    "ends the last turn with another token": (
        template("{{ m.content }}{{ '</s>' if loop.last else '<end>' }}"),
        "yes<end>|why/ né </s>",
    ),
    "moves the system prompt": (
        template(user="{{ 'Be kind. ' * (loop.revindex < 3) }}{{ m.content }}<end>"),
        ANSWERS,
    ),
}


@pytest.fixture
def prepare_chats(tmp_path, prepared, write_tokenizer):
    def prepare(records, template=PLAIN, field="text"):
        tokenizer = load_tokenizer(str(write_tokenizer(chat_template=template, bos_token="<s>")))
        if not isinstance(path := records, Path):
            (path := tmp_path / "a.json").write_text(json.dumps(records))
        return prepared(path, tokenizer, field)

    return prepare


def spelled(ids):
    special = {256: b"<s>", 257: b"</s>", 258: b"<end>", IGNORED: b"\0"}
    return b"".join(special.get(id) or bytes([id]) for id in ids.tolist()).decode()


def answers(data, context=200):
    """The runs of labels, with | between them."""
    labels = "\0".join(spelled(b.labels[0]) for b in data.evaluation_batches(1, context))
    return "|".join(filter(None, labels.split("\0")))


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_count(prepare_chats, name):
    source, wanted = TEMPLATES[name]
    data = prepare_chats([{"messages": chat("yes", "yes", "user: no", "why/ né ")}], source)
    assert answers(data) == wanted
    assert spelled(data.tokens).startswith("<s>user: yes") and (data.tokens == 256).sum() == 1


def test_the_end_of_a_turn_need_not_be_the_eos(write_tokenizer):
    tokenizer = load_tokenizer(str(write_tokenizer(chat_template=PLAIN)))
    assert (tokenizer.end, tokenizer.end_of_turn) == (257, 258)
    assert load_tokenizer("bytes").end_of_turn is None


def test_conversations_as_people_have_them(tmp_path, prepare_chats, capsys):
    shared = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    assert answers(prepare_chats([{"conversations": shared}], field="conversations")) == "a<end>"
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    records = [chat("q", parts), json.dumps(chat("q", "c")), chat("only a question"), []]
    assert answers(prepare_chats([{"messages": m} for m in records])) == "ab<end>|c<end>"
    assert "2 records, and 2 with nothing to learn from" in capsys.readouterr().err

    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [*chat("q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "result"}, {"role": "assistant", "content": "a"}]
    table = pyarrow.Table.from_pylist([{"messages": messages, "tools": '[{"name": "f"}]'}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    calling = "{{ m.tool_calls[0].function | tojson if 'tool_calls' in m else m.content }}<end>"
    data = prepare_chats(tmp_path / "a.parquet", "{{ tools | tojson }}" + template(calling))
    assert answers(data) == '{"name": "f", "arguments": {"x": 1}}<end>|a<end>'
    assert spelled(data.tokens).startswith('[{"name": "f"}]')


@pytest.mark.parametrize(
    "messages, source, message",
    [
        (chat("q", "a"), None, "has no chat template"),
        (chat("q", "a"), "{{ raise_exception('no') }}", "record 1: the chat template says: no"),
        (chat("q", "a"), "{% if %}", "record 1: the chat template says"),
        (chat("q", "a"), "{{ messages[0].content }}", "record 1: .* leaves out .* message 2"),
        (chat("q", "a", "r", "b"), "{{ messages[-1].content }}", "leaves out .* message 1 .user."),
        (chat("q", 1), PLAIN, "message 2: the content must be text, got 1"),
        (chat([{"type": "image"}], "a"), PLAIN, "message 1: the content must be text"),
        (chat("q", "\ud800"), PLAIN, "surrogate"),
        (chat("q" * 2000, "a"), PLAIN, "may have 1,000 characters"),
        ([*chat("q"), "a"], PLAIN, "message 2: expected a role and a content"),
        ([{"role": [], "content": "a"}], PLAIN, "message 1: expected a role and a content"),
        ([{"role": "asistant", "content": "a"}], PLAIN, "did you mean 'assistant'"),
        ([{"role": "assistant", "content": "a", "weight": 0.5}], PLAIN, "'weight' must be 0 or 1"),
        ([{"role": "assistant", "tool_calls": [{}]}], PLAIN, "a tool call must have a name"),
        ("[{'role'", PLAIN, "not valid JSON"),
        ("[" * 100_000, PLAIN, "nested too deeply"),
    ],
    ids=range(16),
)
def test_bad_conversations_are_refused(prepare_chats, monkeypatch, messages, source, message):
    monkeypatch.setattr(conversations, "LIMIT", 1000)
    with pytest.raises(UserError, match=message):
        prepare_chats([{"messages": messages}], source)


def test_text_and_conversations_do_not_mix(prepare_chats):
    with pytest.raises(UserError, match=r"record 2 is a conversation and .*record 1 is text"):
        prepare_chats([{"text": "a"}, {"messages": chat("q", "a")}])


def test_each_row_is_one_conversation_cut_to_the_context(prepare_chats):
    turns = [("q", "long answer"), ("long question", "a"), *(("q", str(n)) for n in range(5))]
    data = prepare_chats([{"messages": chat(*pair)} for pair in turns])
    assert answers(data, context=24) == "long|" + "|".join(f"{n}<end>" for n in range(5))
    assert data.note(24).startswith("2 of 7 conversations are cut at the context of 24, and 1 ")
    assert data.note(24).endswith("--context 35") and not data.note(35)
    training, held_out = data.split(recipe := Recipe(batch=5, context=24))
    first, second = map(training.training_batches(recipe), (1, 2))
    assert answers(held_out) == "4<end>" and not first.continues
    assert sorted(spelled(first.labels[:, 20])) == [*"0123l"] and (first.tokens[:, 0] == 256).all()
    assert (first.tokens != second.tokens).any()
    with pytest.raises(UserError, match="7 conversations leave 0 to train on"):
        data.split(Recipe(batch=1, context=8))


@pytest.mark.parametrize(
    "model, layout",
    [
        ("llama-tiny", "--micro-batch 1"),
        ("llama-tiny --model.window 9", "--pack --tp 2 --recompute full"),
        ("gpt-tiny --model.bias", "--pack --pp 2 --micro-batch 1"),
    ],
)
def test_train_and_eval_give_the_loss_of_transformers(tmp_path, write_tokenizer, model, layout):
    """Answers differ in length, so a mean of the micro-batches' means would differ."""
    folder = write_tokenizer(chat_template=PLAIN, bos_token="<s>")
    chats = [chat("q", "a"), chat("", "much longer an answer"), chat("a", "b", "c", "déjà")]
    chats += [chat("a long question", "so"), chat("held", "out")]
    (file := tmp_path / "a.json").write_text(json.dumps([{"messages": m} for m in chats]))
    corpus.prepare(str(file), str(data := tmp_path / "ready"), load_tokenizer(str(folder)), "text")
    bare = shutil.copy(folder / "tokenizer.json", tmp_path)  # so that no job imports transformers
    options = layout, "--context 96 --steps 1 --lr 0 --tokenizer", [bare], "--data", data
    run("train", model, SMALL, *options, "--out", out := tmp_path / "run", ranks=2).ok()

    export(Export(str(out)))
    model, tokenizer = (
        their_model(out / "export"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    def their_loss(chats):
        total, count = 0, 0
        for messages in chats:
            found = tokenizer.apply_chat_template(
                messages,
                chat_template=MARKED,
                return_assistant_tokens_mask=True,
                return_tensors="pt",
            )
            labels = found.input_ids.where(found.assistant_masks == 1, -100)
            total += model(found.input_ids, labels=labels, num_items_in_batch=1).loss
            count += found.assistant_masks.sum()
        return total / count

    (loss := their_loss(chats[:4])).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    wanted = [loss.item(), norm.item(), their_loss(chats[4:]).item()]
    assert metrics(out, "loss", "grad_norm", "val_loss") == pytest.approx(wanted, rel=1e-5)

    held_out = json.loads(run("eval", out).ok())  # "out" and the end of its turn
    assert held_out["tokens"] == 4 and held_out["loss"] == pytest.approx(wanted[2], rel=1e-5)
    assert held_out["bits_per_byte"] == pytest.approx(wanted[2] * 4 / math.log(2) / 3, rel=1e-5)
    scores = json.loads(run("eval", out, "--data", data).ok())
    assert scores["loss"] == pytest.approx(their_loss(chats).item(), rel=1e-5)


def test_the_closing_sample_answers_a_held_out_question(tmp_path, write_tokenizer):
    folder = write_tokenizer(chat_template=PLAIN, bos_token="<s>")
    chats = [chat(f"q{number}", "aaa") for number in range(10)]
    (file := tmp_path / "a.json").write_text(json.dumps([{"messages": m} for m in chats]))
    options = "--context 32 --steps 40 --lr 0.02 --sample-tokens 9 --tokenizer", folder
    result = run("train llama-tiny", SMALL, *options, "--data", file, "--out", tmp_path / "run")
    assert "sample:\nuser: q9\nassistant: aa" in result.ok() + result.err
