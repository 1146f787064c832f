"""`tp-layers run`: an unmodified Megatron script, with our flags added to it."""

import argparse
import importlib.util
import json
import logging
import os
import sys
from pathlib import Path
from types import ModuleType

from tp_layers.kernels.log import say_once
from tp_layers.kernels.stats import stats
from tp_layers.models.device import best_device_type
from tp_layers.models.megatron.cli import compare, flags, preflight
from tp_layers.models.megatron.patch import first_run
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_patched import FOR_CHILDREN, execute


def run_script(script: Path, arguments: list[str]) -> None:
    if not script.is_file():
        raise UserError(f"{script}: no such script")
    # Our flags come off the line, so that a script with a parser of its own runs too.
    parser = argparse.ArgumentParser("tp-layers run", add_help=False, allow_abbrev=False)
    flags.register(parser, with_mindspeeds=importlib.util.find_spec("mindspeed") is None)
    ours, arguments = parser.parse_known_args(arguments)
    sys.argv = [str(script), *arguments]
    # In place of the folder that Python put first for us, which under -P it did not.
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(script.resolve().parent)]
    script, device_type = script.absolute(), best_device_type()
    if device_type == "cpu":
        say_once("no accelerator found, so Megatron runs on the CPU over gloo")
    # Megatron's parser, which needs this flag, checks ours along with its own, in one message.
    if not any(argument.startswith("--micro-batch-size") for argument in arguments):
        preflight.check(ours, flags.wants_fusion(ours))

    # Not runpy, which could not take the rewritten code.
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    main.__spec__ = importlib.util.find_spec("tp_layers.recipes.run_child")
    os.environ[FOR_CHILDREN] = json.dumps([str(script), device_type, vars(ours)])
    execute(script, device_type, ours, vars(main))
    _say_what_had_no_effect(ours)


def _say_what_had_no_effect(ours: argparse.Namespace) -> None:
    if not flags.wants_fusion(ours):
        if "megatron.training.arguments" not in sys.modules:
            preflight.check(ours, fuses=False)
    elif not (first_run.any_layer_has_run() or stats()):  # a compiled layer shows only in stats
        problem = "nothing was fused: none of Megatron's parallel linear layers ran in this process"
        say_once(f"warning: {problem}", level=logging.WARNING)
    elif compare.has_seen_no_step():
        say_once("warning: --coc-compare saw no torch.optim optimizer step", level=logging.WARNING)
