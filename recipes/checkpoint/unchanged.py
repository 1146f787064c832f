"""What must stay as it was when a checkpoint was saved: the model, and the tokens of each step."""

import os
from pathlib import Path
from typing import Any

from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import PATHS, Recipe, load_recipe
from tp_layers.recipes.run_folder import RunFolder

_FIXED = (*PATHS, "field", "val_fraction", "context", "pack", "batch", "seed")


def fixed_keys(recipe: Recipe) -> dict[str, Any]:
    """A checkpoint keeps these, since anyone can edit recipe.toml."""
    return {key: getattr(recipe, key) for key in _FIXED}


def recipe_of(run: RunFolder, checkpoint: Checkpoint) -> Recipe:
    """The run's recipe, unless it has been edited where it may not be."""
    recipe = load_recipe(str(run.recipe))
    if change := _first_change(recipe, run, checkpoint):
        key, saved = change
        raise UserError(f"{run.recipe} has been edited: the run was trained with {key} = {saved!r}")
    return recipe


def check_recipe(recipe: Recipe, run: RunFolder, checkpoint: Checkpoint) -> None:
    if change := _first_change(recipe, run, checkpoint):
        key, saved = change
        raise UserError(
            f"{key} cannot change on --resume (the run has {saved!r}); "
            f"start a new run with --init-from {run.path}"
        )


def check_corpus(prefix: str, checkpoint: Checkpoint) -> str:
    """Reads all of it, and returns its digest. Megatron must have been started."""
    from tp_layers.recipes.data import corpus

    digest, saved = corpus.digest(prefix), checkpoint.index["corpus"]
    if not (digest == saved if isinstance(saved, str) else corpus.matches(prefix, saved)):
        raise UserError(
            f"a run's data cannot change, and {prefix} does not hold the tokens that "
            f"{checkpoint.folder} was trained on"
        )
    return digest


def _first_change(recipe: Recipe, run: RunFolder, checkpoint: Checkpoint) -> tuple[str, Any] | None:
    """The key, and the value that it had."""
    for key, saved in vars(checkpoint.model).items():
        if getattr(recipe.model, key) != saved:
            return f"model.{key}", saved
    # Of the recipe, format 1 holds only the model.
    fixed = fixed_keys(load_recipe(str(run.recipe))) | checkpoint.index.get("recipe", {})
    if not Path(f"{run.tokens}.idx").exists():
        del fixed["data"]  # it is read in place, and may move
    for key, value in fixed_keys(recipe).items():
        if value != (saved := fixed.get(key, value)):
            is_path = key in PATHS and value and saved
            if not is_path or os.path.realpath(value) != os.path.realpath(saved):
                return key, saved
    return None
