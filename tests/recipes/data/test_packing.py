"""Several examples in a row. test_chat.py compares a packed step's loss with transformers'."""

import functools
import json

import numpy as np
import pytest
import torch

from tp_layers.models.attention import attend, attend_in_window
from tp_layers.models.packed_attention import attend_packed
from tp_layers.recipes.data.batches import IGNORED
from tp_layers.recipes.data.packing import Rows
from tp_layers.recipes.recipe import Recipe

from commands import SMALL, run


def test_every_example_is_in_one_row_and_little_room_is_left():
    lengths = np.random.RandomState(0).randint(1, 65, 2000)
    stops = (lengths + 1).cumsum()
    bounds = np.stack([stops - lengths - 1, stops], 1)
    rows = Rows.packed(bounds, 64)
    each = [rows[row] for row in range(len(rows))]
    assert sorted(np.concatenate(each).tolist()) == bounds.tolist()
    assert max((np.diff(row) - 1).sum() for row in each) == 64
    assert lengths.sum() > 0.98 * 64 * len(rows)


def test_packed_documents_predict_each_of_their_tokens_once_and_no_others(tmp_path, prepared):
    texts = ["abc", "d" * 20, "", "e", "fghij", "klmnopq"]
    (tmp_path / "a.json").write_text(json.dumps(texts))
    recipe = Recipe(pack=True, context=8, batch=9, val_fraction=0.2)
    training, held_out = prepared(tmp_path / "a.json").split(recipe)

    def pairs(batch):
        assert ((batch.positions >= 0) == (batch.labels != IGNORED)).all()
        columns = (
            x[batch.positions >= 0].tolist() for x in (batch.positions, batch.tokens, batch.labels)
        )
        return sorted(zip(*columns, strict=True))

    def wanted(documents):
        ids = [f"{text}\n".encode() for text in documents]
        return sorted((at % 8, x[at], x[at + 1]) for x in ids for at in range(len(x) - 1))

    assert pairs(training.training_batches(recipe)(1)) == wanted(texts[:-1])
    assert pairs(*held_out.evaluation_batches(3, 8)) == wanted(texts[-1:])


@pytest.mark.parametrize("attention", [attend, functools.partial(attend_in_window, window=5)])
def test_attention_and_its_gradients_are_each_examples_own(attention):
    rows = [[70, 3, 1, 20], [], [33, 40, 27]]
    positions = torch.full((3, 100), -1)
    spans = []
    for row, lengths in enumerate(rows):
        for stop, length in zip(np.cumsum(lengths).tolist(), lengths, strict=True):
            spans.append((slice(stop - length, stop), slice(row, row + 1)))
            positions[row, stop - length : stop] = torch.arange(length)
    qkv = [
        torch.randn(100, 3, heads, 4, dtype=torch.float64, requires_grad=True)
        for heads in (4, 2, 2)
    ]
    packed = attend_packed(attention, *qkv, positions)
    got = torch.cat([packed[span] for span in spans])
    wanted = torch.cat([attention(*(x[span] for x in qkv)) for span in spans])
    weights = torch.randn_like(got)
    grads = [torch.autograd.grad(result, qkv, weights) for result in (got, wanted)]
    torch.testing.assert_close((got, grads[0]), (wanted, grads[1]))
    assert attend_packed(attention, *qkv, torch.full((3, 100), -1)).isfinite().all()


def test_an_lstm_does_not_pack_and_a_run_keeps_its_choice(tmp_path):
    assert "--pack is for transformers" in run("train lstm-tiny --pack --out", tmp_path).error()
    run("train gpt-tiny", SMALL, "--pack --steps 1 --out", tmp_path).ok()
    changed = run("train gpt-tiny --resume --no-pack --steps 2 --out", tmp_path)
    assert "pack cannot change on --resume" in changed.error()
