"""Conversations as people have them, against the equivalent file of clean messages."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from tp_layers.recipes.data.batches import IGNORED
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.errors import UserError


def template(
    arguments="{{ c.function.arguments | tojson }}", thought="reasoning_content", marks=False
):
    answer = (
        f"{{% if m.{thought} %}}({{{{ m.{thought} }}}}){{% endif %}}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}}{arguments}"
        "{% endfor %}<end>"
    )
    marked = f"{{% generation %}}{answer}{{{{ '\\n' }}}}{{% endgeneration %}}"
    return (
        "{% if messages[0].role != 'system' %}system: the default<end>{% endif %}"
        "{{ tools | tojson if tools else '' }}{{ style }}"
        "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}{{ m.role }}: "
        f"{{% if m.role == 'assistant' %}}{marked if marks else answer}"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return turn("assistant", tool_calls=[call])


@pytest.fixture
def read(tmp_path, prepared, write_tokenizer):
    """The text of a file's tokens, with the labels between braces."""

    def read(records, source=None, suffix="jsonl"):
        path = tmp_path / f"data.{suffix}"
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        elif suffix == "csv":
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, records[0])
                writer.writeheader()
                writer.writerows(records)
        else:
            path.write_text("\n".join(map(json.dumps, records)))
        data = prepared(
            path, load_tokenizer(str(write_tokenizer(chat_template=source or template())))
        )
        pieces = [{257: "</s>", 258: "<end>"}.get(id) or chr(id) for id in data.tokens.tolist()]
        for start, stop in data.turns:
            pieces[start] = "«" + pieces[start]
            pieces[stop - 1] += "»"
        assert (next(data.evaluation_batches(1, 400)).labels != IGNORED).any()
        return "".join(pieces)

    return read


Q, A = turn("user", "Why?"), turn("assistant", "Because.")
SYSTEM = turn("system", "Be brief.")
CALL = [Q, calling("look", where="up", far=True), turn("tool", "7"), A]
AS_TEXT = {"name": "look", "arguments": '{"where":"up","far":true}'}
TOOL = {"name": "look", "parameters": {"type": "object"}}
SHARED = zip(
    ("human", "function_call", "observation", "gpt"),
    ("Why?", json.dumps(AS_TEXT), "7", "Because."),
    strict=True,
)
THOUGHT = [Q, A | {"reasoning_content": "Hm."}]
EQUIVALENT = {
    "a system key": ({"System": "Be brief.", "messages": [Q, A]}, [SYSTEM, Q, A]),
    "the same twice": ({"system": "Be brief.", "messages": [SYSTEM, Q, A]}, [SYSTEM, Q, A]),
    "developer": ({"messages": [turn("Developer", "Be brief."), Q, A]}, [SYSTEM, Q, A]),
    "function_call": (
        {"messages": [Q, turn("assistant", None, function_call=AS_TEXT), turn("function", "7"), A]},
        CALL,
    ),
    "a flat call": ({"messages": [Q, turn("assistant", tool_calls=[AS_TEXT]), *CALL[2:]]}, CALL),
    "sharegpt": ({"conversations": [{"from": f, "value": v} for f, v in SHARED]}, CALL),
    "a reasoning part": (
        {
            "messages": [
                Q,
                turn(
                    "assistant",
                    [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Because."}],
                ),
            ]
        },
        THOUGHT,
    ),
    "thinking": ({"messages": [Q, A | {"thinking": "Hm."}]}, THOUGHT),
    "a refusal": ({"messages": [Q, turn("assistant", None, refusal="Because.")]}, [Q, A]),
    "instruction": ({"instruction": "Why?", "input": "", "output": "Because."}, [Q, A]),
    "an input and a history": (
        {"instruction": "Why?", "input": "Now.", "output": 4, "history": [["Why?", "Because."]]},
        [Q, A, turn("user", "Why?\n\nNow."), turn("assistant", "4")],
    ),
    "prompt": ({"prompt": "Why?", "completion": "Because.", "system": "Be brief."}, [SYSTEM, Q, A]),
    "prompt as messages": (
        {"prompt": [Q, A, Q], "completion": [A]},
        [Q, A | {"weight": 0}, Q, A],
    ),
    "weights on all turns": ({"messages": [Q | {"weight": 1.0}, A | {"weight": 1.0}]}, [Q, A]),
    "a mask beside the messages": (
        {"messages": [Q, A, Q, A], "loss_mask": [0, 0, 0, 1]},
        [Q, A | {"weight": 0}, Q, A],
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_a_record_gives_what_its_clean_form_gives(read, name):
    record, messages = EQUIVALENT[name]
    assert read([record]) == read([{"messages": messages}])


def test_what_the_clean_form_gives(read):
    record = {"messages": [SYSTEM, *CALL[:3], THOUGHT[1]], "functions": [TOOL]}
    assert read([record | {"chat_template_kwargs": {"style": "!"}}]) == (
        json.dumps([{"type": "function", "function": TOOL}])
        + "!system: Be brief.<end>user: Why?<end>"
        + 'assistant: «look{"where": "up", "far": true}<end>»tool: 7<end>'
        + "assistant: «(Hm.)Because.<end>»"
    )


@pytest.mark.parametrize("marks", [False, True])
def test_a_turn_that_is_marked_is_not_learnt(read, marks):
    keys = "loss_mask", "step_loss_mask", "loss_weight", "loss", "train", "weight"
    marked = [{key: off} for key in keys for off in (0, False)] + [{"masked": True}]
    records = [{"messages": [SYSTEM, Q, turn("assistant", "No.", **mark), Q, A]} for mark in marked]
    nothing = [
        {"messages": [Q, A], "weight": 0},
        {"prompt": "a", "completion": "b", "label": False},
    ]
    end = "<end>" + "\n" * marks
    wanted = f"user: Why?<end>assistant: No.{end}user: Why?<end>assistant: «Because.{end}»"
    assert (
        read(records + nothing, template(marks=marks))
        == len(marked) * f"system: Be brief.<end>{wanted}"
    )


def test_tables_give_what_json_gives(read, capsys):
    def tool(**properties):
        return [{"type": "function", "function": {"name": "f", "parameters": properties}}]

    records = [
        {
            "id": 1,
            "system": "Be brief.",
            "messages": [Q, calling("f", a=1)],
            "tools": tool(a="int"),
        },
        {"id": 2, "system": None, "messages": [Q, calling("f", b=[2])], "tools": tool(b="list")},
    ]
    wanted = read(records)
    assert "null" not in wanted and read(records, suffix="parquet") == wanted
    assert capsys.readouterr().err.count("2 records; fields not used: id\n") == 2
    assert '{"a": null}' in read([{"messages": [Q, calling("f", a=None)]}])
    pairs = [{"Instruction": "Why?", "Input": "", "Output": "Because."}]
    assert (
        read(pairs, suffix="csv") == read(pairs, suffix="parquet") == read([{"messages": [Q, A]}])
    )


@pytest.mark.parametrize(
    "source",
    [
        template("{{ '' + c.function.arguments }}"),
        template("{{ c.function.arguments }}"),
        template(thought="thinking"),
    ],
    ids=["joins the arguments", "prints the arguments", "calls it thinking"],
)
def test_each_template_gets_the_form_that_it_wants(read, source):
    records = [{"messages": [*CALL[:3], THOUGHT[1]]}]
    assert read(records, source) == read(records)


DROPS_THOUGHTS = template().replace(
    "{{ m.content }}{% for",
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{% for",
)
INLINE = turn("assistant", "<think>Ponder.</think>Because.")


@pytest.mark.parametrize(
    "messages, source, message",
    [
        (THOUGHT, template(thought="other"), "leaves out the reasoning in message 2"),
        (CALL, template(arguments=""), "leaves out the arguments of a call in message 2"),
        (CALL, template().replace(", 'tool'", ""), r"leaves out .* message 3 \(tool\)"),
        ([SYSTEM, Q, A], template().replace("['system', ", "["), r"message 1 \(system\)"),
        ([Q, INLINE, Q, A], DROPS_THOUGHTS, "leaves out all or part of message 2"),
        ([Q | {"train": True}, A], None, "message 1: 'train' asks to learn a user's turn"),
        ([Q, A | {"loss_weight": 2}], None, "message 2: 'loss_weight' must be 0 or 1, got 2"),
        ([Q, turn("assistant", [{"text": "a", "weight": 0}])], None, "only turns can be"),
        (
            [Q, turn("assistant", function_call={"name": "f", "arguments": "{a"})],
            None,
            "not valid JSON",
        ),
    ],
    ids=range(9),
)
def test_what_would_be_lost_is_refused(read, messages, source, message):
    with pytest.raises(UserError, match=f"data.jsonl, line 1.*{message}"):
        read([{"messages": messages}], source)


def test_tools_must_be_written_and_unlearnt_reasoning_may_be_dropped(read):
    with pytest.raises(UserError, match="leaves out the tools"):
        read([{"messages": [Q, A], "tools": [TOOL]}], template().replace("if tools", "if false"))
    text = read([{"messages": [Q, INLINE | {"weight": 0}, Q, INLINE]}], DROPS_THOUGHTS)
    assert text.count("Ponder") == text.count("«") == 1
