"""A model to start from, evaluate or sample: a run, one of its checkpoints, or Hugging Face's."""

from dataclasses import dataclass
from pathlib import Path

from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.stored import Source
from tp_layers.recipes.checkpoint.origin import Origin, load_origin
from tp_layers.recipes.checkpoint.pretrained import open_pretrained, pretrained_weights
from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import INDEX, RunFolder


@dataclass(frozen=True)
class SavedModel:
    name: str
    config: ModelConfig
    tokenizer: str
    origin: Origin
    run: RunFolder | None = None
    checkpoint: Checkpoint | None = None

    def weights(self) -> Source:
        if (checkpoint := self.checkpoint) is None:
            return pretrained_weights(self.name, self.config)
        return lambda name: checkpoint.stored(f"weight/{name}")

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
    """A run's checkpoint is not pruned while the result lives."""
    path = Path(name)
    if (path / INDEX).is_file():
        return _from_checkpoint(name, Checkpoint(path), RunFolder(path.resolve().parent.parent))
    if (run := RunFolder(path)).recipe.is_file():
        if (checkpoint := Checkpoint.latest(run)) is None:
            raise UserError(f"the run {name} has no checkpoint yet")
        return _from_checkpoint(name, checkpoint, run)
    config, origin = open_pretrained(name)
    return SavedModel(name, config, name, origin)


def _from_checkpoint(name: str, checkpoint: Checkpoint, run: RunFolder) -> SavedModel:
    folder, own_run = checkpoint.folder, run if run.is_run() else None
    return SavedModel(name, checkpoint.model, str(folder), load_origin(folder), own_run, checkpoint)
