"""`tp-layers train`: checks a recipe before any rank starts, then sets the run up on each."""

import dataclasses
import functools
import importlib.util
import shutil
from datetime import timedelta
from pathlib import Path

import filelock
import torch
import torch.distributed as dist

from tp_layers.kernels.stats import busiest_backend
from tp_layers.recipes.checkpoint.saved_model import open_model
from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.data.prefixes import files_of_prefix, indexed_prefix, tokens_of_run
from tp_layers.recipes.data.sources import list_files
from tp_layers.recipes.data.tokenizer import load_tokenizer, tokenizer_for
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
    _check_folder(run, resume)
    recipe = _resumed(recipe, run) if run.checkpoints() else _resolved(recipe)
    dp = data_parallel_size(recipe, ranks_of_torchrun())
    check_backend(recipe.coc_backend)
    if recipe.coc_compress != "off" and not recipe.use_coc:
        raise UserError("--coc-compress needs the fused layers: pass --use-coc")
    if recipe.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs the package: pip install tensorboard")
    job = functools.partial(_train_on_rank, recipe, run, resume)
    return launch(job, recipe.tp * recipe.pp * dp, recipe.device)


def _check_folder(run: RunFolder, resume: bool) -> None:
    if run.holds_files_of_others():
        raise UserError(f"{run.path} holds files that a run would overwrite: pass another --out")
    if run.has_begun() and not resume:
        raise UserError(f"{run.path} already holds a run: pass --resume, or another --out")


def _resolved(recipe: Recipe) -> Recipe:
    if recipe.data and indexed_prefix(recipe.data) is None:
        list_files(Path(recipe.data), recipe.field)
    model, tokenizer = recipe.model, recipe.tokenizer or "bytes"
    if recipe.init_from:
        start = open_model(recipe.init_from)
        model = dataclasses.replace(start.config, dropout=model.dropout)
        tokenizer = recipe.tokenizer or start.tokenizer
    needed = tokenizer_for(tokenizer, model.vocab_size).vocab_size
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


def _train_on_rank(recipe: Recipe, run: RunFolder, resume: bool, device: torch.device) -> int:
    start_megatron(device, recipe.tp, recipe.pp, recipe.seed)
    from tp_layers.recipes.data import corpus
    from tp_layers.recipes.train.trainer import Trainer

    # Tokenizing can outlast the default group's timeout.
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    if dist.get_rank() == 0:
        lock = _claim(run)  # noqa: F841 (held until this function returns)
        _check_folder(run, resume)  # another job may have finished here meanwhile
        for leftover in run.leftovers():
            shutil.rmtree(leftover)
        if not run.checkpoints():
            _begin(recipe, run)
    dist.barrier(patient)
    if not run.recipe.exists():
        raise UserError(f"rank {dist.get_rank()} cannot see {run.path}: the hosts must share it")
    tokenizer = load_tokenizer(str(run.tokenizer))
    prefix = tokens_of_run(run, recipe.data)
    trainer = Trainer(recipe, run, corpus.open_corpus(prefix, tokenizer), prefix, device)
    if dist.get_rank() == 0:
        run.save_recipe(to_toml(recipe))  # a resume's changes, now that they have proved good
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


def _begin(recipe: Recipe, run: RunFolder) -> None:
    from tp_layers.recipes.data import corpus

    run.save_recipe(to_toml(recipe))
    tokenizer = load_tokenizer(recipe.tokenizer)
    tokenizer.save(run.tokenizer)
    if recipe.init_from:
        open_model(recipe.init_from).origin_for(recipe.tokenizer).save(run.tokenizer)
    if (prefix := indexed_prefix(recipe.data)) is None:
        corpus.prepare(recipe.data, run.tokens, tokenizer, recipe.field)
    elif Path(prefix) != Path(run.tokens).resolve():
        for path in reversed(files_of_prefix(run.tokens)):  # those of an attempt that failed
            path.unlink(missing_ok=True)


def _claim(run: RunFolder) -> filelock.BaseFileLock:
    run.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run.path / ".lock", timeout=5)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another job is training in {run.path}") from None
    return lock
