"""The `tp-layers` command. It imports torch only once the arguments are known to be good."""

import argparse
import importlib
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tyro

from tp_layers.recipes import commands
from tp_layers.recipes.environment import set_cuda_connections
from tp_layers.recipes.errors import UserError, did_you_mean, print_error
from tp_layers.recipes.recipe import PATHS, Recipe, load_recipe, presets
from tp_layers.recipes.run_folder import RunFolder

# name: (arguments, module, function)
_COMMANDS = {
    "generate": (commands.Generate, "inference", "generate"),
    "eval": (commands.Eval, "inference", "evaluate"),
    "export": (commands.Export, "checkpoint.export", "export"),
    "prepare": (commands.Prepare, "data.prepare", "prepare"),
    "bench": (commands.Bench, "bench.command", "bench"),
    "verify": (commands.Verify, "verify.command", "verify"),
}
_RUN_HELP = "Run a Megatron script with --use-coc: torchrun ... -m tp_layers run SCRIPT [its flags]"


def main() -> None:
    try:
        sys.exit(_dispatch(*sys.argv[1:]))
    except UserError as error:
        print_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _dispatch(name: str = "--help", *arguments: str) -> int:
    if name in ("-h", "--help"):
        return _print_help()
    if name == "--version":
        print(version("tp-layers"))
        return 0
    if name in ("train", "run", "bench", "verify"):
        set_cuda_connections(arguments)
    if name == "run":  # the errors of a user's script keep their tracebacks
        return _run(*arguments)
    try:
        return _train(list(arguments)) if name == "train" else _other(name, arguments)
    except OSError as error:
        raise UserError(str(error)) from None


def _other(name: str, arguments: Sequence[str]) -> int:
    if name not in _COMMANDS:
        raise UserError(
            f"unknown command {name!r}{did_you_mean(name, ['train', 'run', *_COMMANDS])}"
        )
    kind, module, function = _COMMANDS[name]
    command = _parse(kind, arguments, name)
    return getattr(importlib.import_module(f"tp_layers.recipes.{module}"), function)(command)


def _parse(kind: type, arguments: Sequence[str], name: str, **options: Any) -> Any:
    """Expands `~`, which a shell leaves alone in quotes and in --out=~/run."""
    command: Any = tyro.cli(kind, args=arguments, prog=f"tp-layers {name}", **options)
    paths = {key: getattr(command, key, None) for key in (*PATHS, "model", "out")}
    expanded = {k: os.path.expanduser(v) for k, v in paths.items() if isinstance(v, str)}
    return replace(command, **expanded)


def _print_help() -> int:
    summaries = {name: kind.__doc__ for name, (kind, _, _) in _COMMANDS.items()}
    print("usage: tp-layers COMMAND [--help] ...\n")
    for name, summary in {"train": commands.Train.__doc__, **summaries, "run": _RUN_HELP}.items():
        print(f"  {name:9}{summary}")
    print(f"\npresets: {', '.join(presets())}")
    return 0


def _run(script: str = "--help", *arguments: str) -> int:
    if script in ("-h", "--help"):
        from tp_layers.models.megatron.cli import flags

        parser = argparse.ArgumentParser("tp-layers run SCRIPT", description=_RUN_HELP)
        flags.register(parser, with_mindspeeds=True)
        parser.print_help()
        return 0
    from tp_layers.recipes.run_script import run_script

    run_script(Path(os.path.expanduser(script)), list(arguments))
    return 0


def _train(arguments: list[str]) -> int:
    def parse(base: Recipe) -> commands.Train:
        default = commands.Train(**vars(base))
        return _parse(commands.Train, arguments, "train RECIPE", default=default)

    if not arguments or arguments[0].startswith("-"):
        if "-h" in arguments or "--help" in arguments:
            parse(Recipe())
        raise UserError(f"train takes a TOML file or a preset first: {', '.join(presets())}")
    name = arguments.pop(0)
    command = parse(base := load_recipe(name))
    default_run = _default_run(Path(name).stem, command.resume)
    run = RunFolder(Path(command.out)) if command.out else default_run
    if command.resume and run.is_run():
        command = parse(base := load_recipe(str(run.recipe)))
    if command.init_from and replace(command.model, dropout=base.model.dropout) != base.model:
        raise UserError("--init-from decides the model's shape; only --model.dropout may be set")
    recipe = Recipe(**{key: getattr(command, key) for key in vars(Recipe())})
    from tp_layers.recipes.train.command import train

    return train(recipe, run, command.resume)


def _default_run(name: str, resume: bool) -> RunFolder:
    """The first of runs/NAME, runs/NAME-2, ... that is free, or to resume the last that is not."""
    run = last = RunFolder(Path("runs", name))
    for number in itertools.count(2):
        if not run.has_begun():
            break
        last, run = run, RunFolder(Path("runs", f"{name}-{number}"))
    return last if resume else run
