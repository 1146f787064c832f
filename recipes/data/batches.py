"""Which tokens a step sees: a function of the seed and the step alone, whatever the layout."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tp_layers.kernels.comm.rounds import ceil_div
from tp_layers.recipes.data.packing import Rows
from tp_layers.recipes.data.tokenizer import Tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe

IGNORED = -100  # a label that does not count in the loss


class Batch(NamedTuple):
    tokens: np.ndarray  # [sequences, context]
    labels: np.ndarray  # the token after each, or IGNORED
    continues: bool = True  # each row goes on from the last batch's, so an LSTM keeps its state
    positions: np.ndarray | None = None  # in packed rows: from 0 in each example, or -1 in padding

    @classmethod
    def of(cls, windows: np.ndarray, continues: bool = True) -> "Batch":
        """From [sequences, context + 1], padded with IGNORED."""
        return cls(windows[:, :-1].clip(min=0), windows[:, 1:].copy(), continues)


@dataclass(frozen=True)
class Text:
    """Documents end to end, read in windows that ignore their bounds."""

    tokens: np.ndarray
    document_starts: Callable[[], np.ndarray] = lambda: np.zeros(1, np.int64)  # read on demand

    def split(self, recipe: Recipe) -> tuple["Corpus", "Corpus"]:
        """The part to train on, and the part held out."""
        count = len(self.tokens)
        cut = count - max(2, int(count * recipe.val_fraction))
        if recipe.pack and cut > 1:
            return self._examples(0, cut, recipe.context), self._examples(
                cut, count, recipe.context
            )
        if cut < (needed := recipe.batch * recipe.context + 1):
            raise UserError(
                f"the corpus is too short: {count} tokens leave {max(cut, 0)} to train on, and "
                f"one batch of {recipe.batch} × {recipe.context} needs {needed}"
            )
        return Text(self.tokens[:cut]), Text(self.tokens[cut:])

    def training_batches(self, recipe: Recipe) -> Callable[[int], Batch]:
        """A transformer reads shuffled windows. An LSTM reads lanes in order, for its state."""
        steps = (len(self.tokens) - 1) // (recipe.batch * recipe.context)  # in an epoch

        @functools.lru_cache(1)
        def starts(epoch: int) -> np.ndarray:
            """[batch, steps]. Each epoch begins at another offset, so its windows differ."""
            random, count = _random(recipe, epoch), recipe.batch * steps
            offset = random.randint(len(self.tokens) - count * recipe.context)
            order = np.arange(count) if recipe.model.kind == "lstm" else random.permutation(count)
            return (offset + order * recipe.context).reshape(recipe.batch, -1)

        def batch_at(step: int) -> Batch:
            epoch, index = divmod(step - 1, steps)
            return self._batch(starts(epoch)[:, index], recipe.context, continues=index > 0)

        return batch_at

    def evaluation_batches(
        self, batch: int, context: int, limit: int | None = None
    ) -> Iterator[Batch]:
        """Every token but the first is a label once. Lanes spread a `limit` over the whole text."""
        steps = ceil_div(self.count_sequences(context), batch)
        for step in range(min(steps, limit or steps)):
            yield self._batch((np.arange(batch) * steps + step) * context, context, step > 0)

    def count_sequences(self, context: int) -> int:
        if len(self.tokens) < 2:
            raise UserError("the text is too short: it takes two tokens to predict one")
        return ceil_div(len(self.tokens) - 1, context)

    def count_bytes(self, tokenizer: Tokenizer, context: int) -> int:
        """Of the labels of a whole evaluation."""
        return tokenizer.count_bytes(self.tokens[1:])

    def note(self, context: int) -> str:
        """What the user should know of how `context` suits the data."""
        return ""

    def question(self, context: int) -> list[int] | None:
        """The tokens before some answer, for a model to go on from."""
        return None

    def _examples(self, first: int, end: int, context: int) -> "Examples":
        """The documents between two tokens, to be packed. A long one is several examples."""
        inside = self.document_starts()
        edges = np.concatenate([[first], inside[(inside > first) & (inside < end)], [end]])
        pieces = -((1 - np.diff(edges)) // context)  # each one's labels, by the context
        document = np.repeat(np.arange(len(pieces)), pieces)
        piece = np.arange(len(document)) - (pieces.cumsum() - pieces)[document]
        starts = edges[document] + context * piece
        bounds = np.stack([starts, np.minimum(starts + context + 1, edges[document + 1])], 1)
        examples = Examples(self.tokens, bounds, None, packs=True)
        examples.count_sequences(context)
        return examples

    def _batch(self, starts: np.ndarray, context: int, continues: bool) -> Batch:
        rows = [self.tokens[start : start + context + 1] for start in starts]
        return Batch.of(_padded(rows, len(rows), context), continues)


@dataclass(frozen=True)
class Examples:
    """Conversations, or packed documents. Each sees all of itself and nothing else."""

    tokens: np.ndarray
    bounds: np.ndarray  # [examples, 2]: where each starts and stops in `tokens`
    # [turns, 2]: the same for each run of labels, over the whole corpus. None: all tokens count.
    turns: np.ndarray | None
    packs: bool = False  # else each has a row to itself
    _rows: dict[int, Rows] = field(default_factory=dict, init=False)  # by the context

    def split(self, recipe: Recipe) -> tuple["Corpus", "Corpus"]:
        count = len(self.bounds)
        cut = count - max(1, int(count * recipe.val_fraction))
        parts = np.split(self.bounds, [cut])
        training, held_out = (replace(self, bounds=part, packs=recipe.pack) for part in parts)
        if (usable := len(training._usable(recipe.context))) < (1 if recipe.pack else recipe.batch):
            raise UserError(
                f"the corpus is too short: {count} conversations leave {usable} to train on with "
                f"an answer within the context of {recipe.context}, and a batch is {recipe.batch}"
            )
        held_out.count_sequences(recipe.context)  # now, not at the first evaluation
        return training, held_out

    def training_batches(self, recipe: Recipe) -> Callable[[int], Batch]:
        rows = self._rows_of(recipe.context)
        order = functools.lru_cache(1)(lambda e: _random(recipe, e).permutation(len(rows)))

        def batch_at(step: int) -> Batch:
            epoch, index = divmod(step - 1, max(1, len(rows) // recipe.batch))
            chosen = order(epoch)[index * recipe.batch :][: recipe.batch]
            return self._batch([rows[row] for row in chosen], recipe.batch, recipe.context)

        return batch_at

    def evaluation_batches(
        self, batch: int, context: int, limit: int | None = None
    ) -> Iterator[Batch]:
        rows = self._rows_of(context)
        steps = ceil_div(self.count_sequences(context), batch)
        for step in range(min(steps, limit or steps)):
            yield self._batch([rows[row] for row in range(step, len(rows), steps)], batch, context)

    def count_sequences(self, context: int) -> int:
        if count := len(self._rows_of(context)):
            return count
        if self.turns is None:
            raise UserError("the documents are too short: it takes two tokens to predict one")
        raise UserError(
            f"no conversation to score has an answer within {context} tokens; raise --context"
        )

    def count_bytes(self, tokenizer: Tokenizer, context: int) -> int:
        rows = (batch.labels for batch in self.evaluation_batches(1, context))
        return sum(tokenizer.count_bytes(labels[labels != IGNORED]) for labels in rows)

    def note(self, context: int) -> str:
        lengths = np.diff(self.bounds)[:, 0] - 1  # the last token is only a label
        if not (cut := int((lengths > context).sum())):
            return ""
        return (
            f"{cut:,} of {len(lengths):,} conversations are cut at the context of {context}, and "
            f"{len(lengths) - len(self._usable(context)):,} of those are left out, having no "
            f"answer before the cut; the longest needs --context {lengths.max()}"
        )

    def question(self, context: int) -> list[int] | None:
        if self.turns is None:
            return None
        start = self._usable(context)[0, 0]
        answer = self._turn_starts[self._turn_starts.searchsorted(start)]
        return self.tokens[start:answer].tolist()

    @functools.cached_property
    def _turn_starts(self) -> np.ndarray:
        """Contiguous, or each search would copy it. The corpus's end follows the last."""
        assert self.turns is not None
        return np.append(self.turns[:, 0], len(self.tokens))

    def _usable(self, context: int) -> np.ndarray:
        """The bounds, cut to the context, of those that keep a label."""
        starts = self.bounds[:, 0]
        stops = np.minimum(self.bounds[:, 1], starts + context + 1)
        first_labels = starts + 1
        if self.turns is not None:
            first_labels = self._turn_starts[self._turn_starts.searchsorted(starts)]
        return np.stack([starts, stops], 1)[first_labels < stops]

    def _rows_of(self, context: int) -> Rows:
        if context not in self._rows:
            usable = self._usable(context)
            self._rows[context] = Rows.packed(usable, context) if self.packs else Rows.each(usable)
        return self._rows[context]

    def _batch(self, rows: list[np.ndarray], count: int, context: int) -> Batch:
        """Each row is the bounds of its examples. An example's last token is only a label."""
        tokens = np.zeros((count, context), np.int64)
        labels = np.full_like(tokens, IGNORED)
        positions = np.full_like(tokens, -1)
        for row, examples in enumerate(rows):
            used = 0
            for start, stop in examples:
                ids = self.tokens[start:stop].astype(np.int64)
                check_ids(ids)
                place = row, slice(used, used + len(ids) - 1)
                tokens[place] = ids[:-1]
                labels[place] = np.where(self._counts(start, stop), ids, IGNORED)[1:]
                positions[place] = np.arange(len(ids) - 1)
                used += len(ids) - 1
        return Batch(tokens, labels, False, positions if self.packs else None)

    def _counts(self, start: int, stop: int) -> np.ndarray:
        counts = np.full(stop - start, self.turns is None)
        if self.turns is not None:
            first, last = self._turn_starts.searchsorted([start, stop])
            for begin, end in self.turns[first:last] - start:
                counts[begin:end] = True
        return counts


Corpus = Text | Examples


def check_ids(tokens: np.ndarray) -> None:
    if tokens.dtype.kind == "i" and (least := tokens.min(initial=0)) < 0:
        raise UserError(
            f"the corpus holds token {least}, but no id is negative; "
            "its type may be too narrow for the vocabulary, or it may hold labels"
        )


def _random(recipe: Recipe, epoch: int) -> np.random.RandomState:
    return np.random.RandomState([recipe.seed % 2**32, epoch])  # whose stream is frozen


def _padded(rows: list[np.ndarray], count: int, context: int) -> np.ndarray:
    windows = np.full((count, context + 1), IGNORED, np.int64)
    for window, row in zip(windows, rows, strict=False):
        check_ids(row)
        window[: len(row)] = row
    return windows
