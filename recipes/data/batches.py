"""Which tokens a step sees: a function of the seed and the step alone, whatever the layout."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tp_layers.kernels.comm.rounds import ceil_div
from tp_layers.recipes.data.tokenizer import Tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe

IGNORED = -100  # a label that does not count in the loss


class Batch(NamedTuple):
    tokens: np.ndarray  # [sequences, context]
    labels: np.ndarray  # the token after each, or IGNORED
    continues: bool = True  # each row goes on from the last batch's, so an LSTM keeps its state

    @classmethod
    def of(cls, windows: np.ndarray, continues: bool = True) -> "Batch":
        """From [sequences, context + 1], padded with IGNORED."""
        return cls(windows[:, :-1].clip(min=0), windows[:, 1:].copy(), continues)


@dataclass(frozen=True)
class Text:
    """Documents end to end, read in windows that ignore their bounds."""

    tokens: np.ndarray

    def split(self, recipe: Recipe) -> tuple["Corpus", "Corpus"]:
        """The part to train on, and the part held out."""
        count = len(self.tokens)
        cut = count - max(2, int(count * recipe.val_fraction))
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

    def _batch(self, starts: np.ndarray, context: int, continues: bool) -> Batch:
        rows = [self.tokens[start : start + context + 1] for start in starts]
        return Batch.of(_padded(rows, len(rows), context), continues)


@dataclass(frozen=True)
class Conversations:
    """One in each row, so that an answer sees all of its own conversation and nothing else."""

    tokens: np.ndarray
    bounds: np.ndarray  # [conversations, 2]: where each starts and stops in `tokens`
    turns: np.ndarray  # [turns, 2]: the same for each run of labels, over the whole corpus

    def split(self, recipe: Recipe) -> tuple["Corpus", "Corpus"]:
        count = len(self.bounds)
        cut = count - max(1, int(count * recipe.val_fraction))
        training, held_out = (replace(self, bounds=part) for part in np.split(self.bounds, [cut]))
        if (usable := len(training._usable(recipe.context))) < recipe.batch:
            raise UserError(
                f"the corpus is too short: {count} conversations leave {usable} to train on with "
                f"an answer within the context of {recipe.context}, and a batch is {recipe.batch}"
            )
        held_out.count_sequences(recipe.context)  # now, not at the first evaluation
        return training, held_out

    def training_batches(self, recipe: Recipe) -> Callable[[int], Batch]:
        usable = self._usable(recipe.context)
        order = functools.lru_cache(1)(lambda e: _random(recipe, e).permutation(len(usable)))

        def batch_at(step: int) -> Batch:
            epoch, index = divmod(step - 1, len(usable) // recipe.batch)
            chosen = order(epoch)[index * recipe.batch :][: recipe.batch]
            return self._batch(usable[chosen], recipe.batch, recipe.context)

        return batch_at

    def evaluation_batches(
        self, batch: int, context: int, limit: int | None = None
    ) -> Iterator[Batch]:
        usable, steps = self._usable(context), ceil_div(self.count_sequences(context), batch)
        for step in range(min(steps, limit or steps)):
            yield self._batch(usable[step::steps], batch, context)

    def count_sequences(self, context: int) -> int:
        if not (count := len(self._usable(context))):
            raise UserError(
                f"no conversation to score has an answer within {context} tokens; raise --context"
            )
        return count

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

    @functools.cached_property
    def _turn_starts(self) -> np.ndarray:
        """Contiguous, or each search would copy it. The corpus's end follows the last."""
        return np.append(self.turns[:, 0], len(self.tokens))

    def _usable(self, context: int) -> np.ndarray:
        """The bounds, cut to the context, of those that keep a label."""
        starts = self.bounds[:, 0]
        stops = np.minimum(self.bounds[:, 1], starts + context + 1)
        first_labels = self._turn_starts[self._turn_starts.searchsorted(starts)]
        return np.stack([starts, stops], 1)[first_labels < stops]

    def _batch(self, bounds: np.ndarray, rows: int, context: int) -> Batch:
        windows = _padded([self.tokens[start:stop] for start, stop in bounds], rows, context)
        counts = np.zeros(windows.shape, bool)
        for row, span in enumerate(bounds):
            first, last = self._turn_starts.searchsorted(span)
            for start, stop in self.turns[first:last] - span[0]:
                counts[row, start:stop] = True
        batch = Batch.of(windows, continues=False)
        batch.labels[~counts[:, 1:]] = IGNORED
        return batch


Corpus = Text | Conversations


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
