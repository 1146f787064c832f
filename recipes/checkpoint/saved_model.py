"""A model to start from, evaluate or sample: a run, one of its checkpoints, or Hugging Face's."""

import functools
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.stored import Source
from tp_layers.models.lm.weights import BY_VOCABULARY
from tp_layers.recipes.checkpoint.origin import Origin, load_origin
from tp_layers.recipes.checkpoint.pretrained import open_pretrained, pretrained_weights
from tp_layers.recipes.checkpoint.shards import INDEX, Checkpoint
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import from_table
from tp_layers.recipes.run_folder import RunFolder


@dataclass(frozen=True)
class SavedModel:
    name: str
    config: ModelConfig
    tokenizer: str
    origin: Origin
    run: RunFolder | None = None
    checkpoint: Checkpoint | None = None

    def weights(self) -> Source:
        if self.checkpoint is None:
            return pretrained_weights(self.name, self.config)
        return functools.partial(read_whole, self.checkpoint, self.config, "weight")

    def origin_for(self, tokenizer: str) -> Origin:
        """Without the special tokens' ids, if that tokenizer has another vocabulary."""
        if tokenizer == self.tokenizer:
            return self.origin
        given = load_tokenizer(tokenizer).fingerprint
        try:
            own = load_tokenizer(self.tokenizer).fingerprint
        except UserError:  # the model came without one
            own = given
        return self.origin if own == given else self.origin.without_tokens()


def open_model(name: str) -> SavedModel:
    path = Path(name)
    if (path / INDEX).is_file():
        return _from_checkpoint(name, path, RunFolder(path.resolve().parent.parent))
    if (run := RunFolder(path)).recipe.is_file():
        if not run.checkpoints():
            raise UserError(f"the run {name} has no checkpoint yet")
        return _from_checkpoint(name, run.checkpoints()[-1], run)
    config, origin = open_pretrained(name)
    return SavedModel(name, config, name, origin)


def read_whole(checkpoint: Checkpoint, config: ModelConfig, role: str, name: str) -> Tensor:
    """A weight, or a moment of the optimizer's, without the vocabulary's padding."""
    whole = checkpoint.read(f"{role}/{name}")
    return whole[: config.vocab_size] if name in BY_VOCABULARY else whole


def _from_checkpoint(name: str, folder: Path, run: RunFolder) -> SavedModel:
    checkpoint = Checkpoint(folder)
    config, origin = from_table(ModelConfig, checkpoint.index["model"]), load_origin(folder)
    return SavedModel(name, config, str(folder), origin, run if run.is_run() else None, checkpoint)
