"""`tp-layers train`: checks a recipe before any rank starts, then sets the run up on each."""

import dataclasses
import functools
import importlib.util
from pathlib import Path

import filelock
import torch
import torch.distributed as dist

from tp_layers.kernels.stats import busiest_backend
from tp_layers.recipes.checkpoint.origin import Origin
from tp_layers.recipes.checkpoint.pruning import remove_leftovers
from tp_layers.recipes.checkpoint.saved_model import SavedModel, open_model
from tp_layers.recipes.checkpoint.shards import Checkpoint, suggesting_an_older_checkpoint
from tp_layers.recipes.checkpoint.unchanged import check_corpus, check_recipe
from tp_layers.recipes.data.prefixes import MASK, files_of_prefix, indexed_prefix, tokens_of_run
from tp_layers.recipes.data.sources import list_files
from tp_layers.recipes.data.tokenizer import load_tokenizer, tokenizer_for
from tp_layers.recipes.errors import UserError, print_warning
from tp_layers.recipes.launch import check_backend, launch, ranks_of_torchrun
from tp_layers.recipes.memory import check_training_fits
from tp_layers.recipes.parallel import on_first_rank, start_megatron
from tp_layers.recipes.recipe import (
    Recipe,
    check_values,
    data_parallel_size,
    to_toml,
    with_absolute_paths,
)
from tp_layers.recipes.run_folder import RunFolder


def train(recipe: Recipe, run: RunFolder, resume: bool) -> int:
    recipe = with_absolute_paths(recipe, Path.cwd())
    check_values(recipe)
    _check_folder(run, resume)
    initial = None
    if run.checkpoints():
        _checkpoint_to_resume(recipe, run)
    else:
        initial = open_model(recipe.init_from) if recipe.init_from else None
        recipe = _resolved(recipe, initial)
    dp = data_parallel_size(recipe, ranks_of_torchrun())
    check_backend(recipe.coc_backend)
    if recipe.coc_compress != "off" and not recipe.use_coc:
        raise UserError("--coc-compress needs the fused layers: pass --use-coc")
    if recipe.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs the package: pip install tensorboard")
    check_training_fits(recipe, dp)
    job = functools.partial(_train_on_rank, recipe, run, resume, initial)
    return launch(job, recipe.tp * recipe.pp * dp, recipe.device)


def _check_folder(run: RunFolder, resume: bool) -> None:
    for path in (run.path, run.all_checkpoints):
        if path.is_symlink() and not path.exists():  # such as to a disk that is not mounted
            raise UserError(f"{path} links to {path.readlink()}, which is gone")
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is not a folder: pass another --out")
    if others := run.files_of_others():
        raise UserError(f"a run would overwrite {others[0]}: move it, or pass another --out")
    if run.has_begun() and not resume:
        raise UserError(f"{run.path} already holds a run: pass --resume, or another --out")


def _resolved(recipe: Recipe, initial: SavedModel | None) -> Recipe:
    if recipe.data and indexed_prefix(recipe.data) is None:
        list_files(Path(recipe.data), recipe.field)
    model, tokenizer = recipe.model, recipe.tokenizer or "bytes"
    if initial:
        model = dataclasses.replace(initial.config, dropout=model.dropout)
        # An earlier attempt took it from a checkpoint that its run may since have pruned.
        is_inherited = Path(tokenizer).parent == Path(recipe.init_from, "checkpoints")
        tokenizer = initial.tokenizer if is_inherited or not recipe.tokenizer else tokenizer
    needed = tokenizer_for(tokenizer, model.vocab_size).vocab_size
    model = dataclasses.replace(
        model, vocab_size=model.vocab_size or needed, positions=model.positions or recipe.context
    )
    return dataclasses.replace(recipe, model=model, tokenizer=tokenizer)


def _checkpoint_to_resume(recipe: Recipe, run: RunFolder) -> Checkpoint | None:
    with suggesting_an_older_checkpoint(run):
        checkpoint = Checkpoint.latest(run)
    if checkpoint:
        check_recipe(recipe, run, checkpoint)
        if (step := checkpoint.index["step"]) > recipe.steps:
            raise UserError(f"the run is at step {step}, past --steps {recipe.steps}")
    return checkpoint


def _train_on_rank(
    recipe: Recipe, run: RunFolder, resume: bool, initial: SavedModel | None, device: torch.device
) -> int:
    start_megatron(device, recipe.tp, recipe.pp, recipe.seed, recipe.ep)
    from tp_layers.recipes.data import corpus
    from tp_layers.recipes.train.trainer import Start, Trainer

    lock = filelock.FileLock(run.path / ".lock", timeout=5)  # held until this function returns

    def set_up() -> Start:
        _claim(run, lock)
        _check_folder(run, resume)  # another job may have finished here meanwhile
        remove_leftovers(run)
        if checkpoint := _checkpoint_to_resume(recipe, run):
            return Start(check_corpus(tokens_of_run(run, recipe.data), checkpoint), checkpoint)
        if resume:
            kept = f"; the last attempt is in {run.set_aside()}" if run.has_begun() else ""
            print_warning(f"no checkpoint in {run.path}: starting from step 0{kept}")
        _begin(recipe, run, initial)
        return Start(corpus.digest(tokens_of_run(run, recipe.data)), initial)

    start = on_first_rank(set_up)
    if not run.recipe.exists():
        raise UserError(f"rank {dist.get_rank()} cannot see {run.path}: the hosts must share it")
    tokenizer = load_tokenizer(str(run.tokenizer))
    data = corpus.open_corpus(tokens_of_run(run, recipe.data), tokenizer)
    trainer = Trainer(recipe, run, data, start, device)
    del start  # its checkpoint may now be pruned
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


def _begin(recipe: Recipe, run: RunFolder, initial: SavedModel | None) -> None:
    from tp_layers.recipes.data import corpus

    run.save_recipe(to_toml(recipe))
    tokenizer = load_tokenizer(recipe.tokenizer)
    tokenizer.save(run.tokenizer)
    if (prefix := indexed_prefix(recipe.data)) is None:
        corpus.prepare(recipe.data, run.tokens, tokenizer, recipe.field)
    elif Path(prefix) != Path(run.tokens).resolve():
        for path in reversed(files_of_prefix(run.tokens)):  # those of an attempt that failed
            path.unlink(missing_ok=True)
    origin = initial.origin_for(recipe.tokenizer) if initial else Origin()
    if Path(tokens_of_run(run, recipe.data) + MASK).exists():  # conversations
        origin = origin.ending_also_at(tokenizer.end, tokenizer.end_of_turn)
    origin.save(run.tokenizer)


def _claim(run: RunFolder, lock: filelock.BaseFileLock) -> None:
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another job is training in {run.path}") from None
