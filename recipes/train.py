"""`tp-layers train`: checks a recipe before any rank starts, then sets the run up on each."""

import dataclasses
import functools
import importlib.util
import shutil
from pathlib import Path

import filelock
import torch
import torch.distributed as dist

from tp_layers.kernels.link import busiest_backend
from tp_layers.recipes.checkpoint import Checkpoint
from tp_layers.recipes.documents import indexed_prefix, list_files
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.launch import check_backend, launch, ranks_of_torchrun
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.recipe import (
    Recipe,
    check_values,
    data_parallel_size,
    load_recipe,
    to_toml,
    with_absolute_paths,
)
from tp_layers.recipes.run_folder import RunFolder
from tp_layers.recipes.saved_model import open_model
from tp_layers.recipes.tokenizer import load_tokenizer

# These decide which tokens a step sees and what they mean.
_FIXED_ON_RESUME = (
    "model",
    "init_from",
    "field",
    "tokenizer",
    "val_fraction",
    "context",
    "batch",
    "seed",
)


def train(recipe: Recipe, run: RunFolder, resume: bool) -> int:
    check_values(recipe)
    recipe = with_absolute_paths(recipe, Path.cwd())
    if run.has_begun() and not resume:
        raise UserError(f"{run.path} already holds a run: pass --resume, or another --out")
    if not run.checkpoints() and run.holds_files_of_others():
        raise UserError(f"{run.path} holds files that a run would overwrite: pass another --out")
    recipe = _resumed(recipe, run) if run.checkpoints() else _resolved(recipe)
    dp = data_parallel_size(recipe, ranks_of_torchrun())
    check_backend(recipe.coc_backend)
    if recipe.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs the package: pip install tensorboard")
    job = functools.partial(_train_on_rank, recipe, run)
    return launch(job, recipe.tp * recipe.pp * dp, recipe.device)


def _resolved(recipe: Recipe) -> Recipe:
    if recipe.data and indexed_prefix(recipe.data) is None:
        list_files(Path(recipe.data))
    model, tokenizer = recipe.model, recipe.tokenizer or "bytes"
    if recipe.init_from:
        start = open_model(recipe.init_from)
        model = dataclasses.replace(start.config, dropout=model.dropout)
        tokenizer = recipe.tokenizer or start.tokenizer
    needed = load_tokenizer(tokenizer).vocab_size
    if 0 < model.vocab_size < needed:
        raise UserError(f"the tokenizer has {needed} tokens, but the model only {model.vocab_size}")
    model = dataclasses.replace(
        model, vocab_size=model.vocab_size or needed, positions=model.positions or recipe.context
    )
    return dataclasses.replace(recipe, model=model, tokenizer=tokenizer)


def _resumed(recipe: Recipe, run: RunFolder) -> Recipe:
    saved = load_recipe(str(run.recipe))
    own_tokens = Path(f"{run.tokens}.idx").exists()  # else `data` is read in place, and may move
    for key in (*_FIXED_ON_RESUME, "data") if own_tokens else _FIXED_ON_RESUME:
        if getattr(recipe, key) != getattr(saved, key):
            raise UserError(
                f"{key} cannot change on --resume (the run has {getattr(saved, key)!r}); "
                f"start a new run with --init-from {run.path}"
            )
    if (step := Checkpoint(run.checkpoints()[-1]).index["step"]) > recipe.steps:
        raise UserError(f"the run is at step {step}, past --steps {recipe.steps}")
    return recipe


def _train_on_rank(recipe: Recipe, run: RunFolder, device: torch.device) -> int:
    start_megatron(device, recipe.tp, recipe.pp, recipe.seed)
    from tp_layers.recipes import corpus
    from tp_layers.recipes.trainer import Trainer

    prefix = indexed_prefix(recipe.data) if recipe.data else None
    if dist.get_rank() == 0:
        lock = _claim(run)  # noqa: F841 (held until this function returns)
        run.save_recipe(to_toml(recipe))
        for leftover in run.path.glob("checkpoints/step-*.*"):
            shutil.rmtree(leftover)
        if not run.checkpoints():
            tokenizer = load_tokenizer(recipe.tokenizer)
            tokenizer.save(run.tokenizer)
            if prefix is None:
                corpus.prepare(recipe.data, run.tokens, tokenizer, recipe.field)
    dist.barrier()
    if not run.recipe.exists():
        raise UserError(f"rank {dist.get_rank()} cannot see {run.path}: the hosts must share it")
    tokenizer = load_tokenizer(str(run.tokenizer))
    trainer = Trainer(recipe, run, corpus.open_tokens(prefix or run.tokens, tokenizer), device)
    if stopped_by := trainer.train():
        return 128 + stopped_by
    if trainer.done == recipe.steps:
        trainer.say(f"{run.path} has done its {recipe.steps} steps; raise --steps to go on")
        return 0
    layers = f"backend {backend}" if (backend := busiest_backend()) else "stock Megatron layers"
    trainer.say(f"trained with {layers} on {device.type}; the run is in {run.path}")
    if recipe.sample_tokens and recipe.pp == 1:
        trainer.say(f"sample:\n{trainer.sample(tokenizer)}")
    return 0


def _claim(run: RunFolder) -> filelock.BaseFileLock:
    run.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run.path / ".lock", timeout=5)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another job is training in {run.path}") from None
    return lock
