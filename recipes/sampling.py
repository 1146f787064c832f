"""Generating text, the same on every tensor-parallel rank."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tp_layers.recipes.data.tokenizer import Tokenizer
from tp_layers.recipes.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """The settings mean what they do in `transformers`, and apply in this order."""

    repetition_penalty: float = 1.0
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0

    def why_invalid(self) -> str | None:
        demands = [
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("temperature", 0 <= self.temperature < math.inf, "at least 0"),
            ("top_k", self.top_k >= 0, "at least 0"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
        ]
        for name, is_met, wanted in demands:
            if not is_met:
                return f"--{name.replace('_', '-')} must be {wanted}, got {getattr(self, name)}"
        return None

    def probabilities(self, logits: Tensor, earlier: list[int]) -> Tensor:
        """[vocabulary] -> [vocabulary], given the tokens so far."""
        from transformers.generation import logits_process as steps

        processors = [steps.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))]
        if self.temperature:
            processors += [
                steps.TemperatureLogitsWarper(float(self.temperature)),
                steps.TopKLogitsWarper(self.top_k or len(logits)),
                steps.TopPLogitsWarper(self.top_p),
            ]
        ids = torch.tensor([earlier], dtype=torch.long)
        scores = steps.LogitsProcessorList(processors)(ids, logits[None])[0]
        if self.temperature == 0:
            return torch.zeros_like(scores).index_fill_(0, scores.argmax(), 1)
        return scores.softmax(0)


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    if ids := [*tokenizer.start, *tokenizer.encode([prompt])[0].tolist()]:
        return ids
    # A text begins where another ends.
    return [tokenizer.end] if tokenizer.end is not None else tokenizer.encode(["\n"])[0].tolist()


@torch.no_grad()
def sample_tokens(
    model: Any,
    prompt: list[int],
    count: int,
    sampling: Sampling,
    seed: int,
    vocab_size: int,
    endings: Collection[int | None],
) -> Iterator[int]:
    """Up to `count` ids below `vocab_size`, each as soon as it is drawn, until one of `endings`."""
    ids, cache = list(prompt), None
    device, generator = next(model.parameters()).device, torch.Generator().manual_seed(seed % 2**64)
    model.eval()
    for _ in range(count):
        logits, cache = model.next_logits(torch.tensor(ids, device=device), cache)
        logits = logits[:vocab_size].cpu().double()
        if not logits.max().isfinite():
            raise UserError("the model's logits are not finite, so its weights may be damaged")
        token = int(torch.multinomial(sampling.probabilities(logits, ids), 1, generator=generator))
        if token in endings:
            return
        ids.append(token)
        yield token


def sample_text(
    model: Any, tokenizer: Tokenizer, question: list[int] | None, count: int, seed: int
) -> str:
    """A text from nothing, or the tokens of a `question` and the answer to them."""
    ids = question or prompt_ids(tokenizer, "")
    endings = [tokenizer.end, tokenizer.end_of_turn] if question else [tokenizer.end]
    new = sample_tokens(model, ids, count, Sampling(), seed, tokenizer.vocab_size, endings)
    return tokenizer.decode(question or []) + "".join(tokenizer.decode_stream(ids, new))
