"""`tp-layers run`: an unmodified Megatron script, with our flags added to it."""

import argparse
import functools
import importlib.util
import json
import logging
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tp_layers.kernels.stats import stats
from tp_layers.models.device import best_device_type, prepare_megatron
from tp_layers.models.import_hooks import after_import
from tp_layers.models.megatron import installed
from tp_layers.models.megatron.cli import compare, flags, preflight
from tp_layers.models.megatron.compat import repairs
from tp_layers.models.megatron.log import say_once
from tp_layers.models.megatron.patch import first_run
from tp_layers.models.megatron_cpu import user_code
from tp_layers.recipes.errors import UserError

_FOR_CHILDREN = "TP_LAYERS_RUNNING"  # JSON: the script, the device type and our parsed flags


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
    os.environ[_FOR_CHILDREN] = json.dumps([str(script), device_type, vars(ours)])
    _execute(script, device_type, ours, vars(main))
    _say_what_had_no_effect(ours)


def run_in_child(namespace: dict[str, Any]) -> None:
    script, device_type, ours = json.loads(os.environ[_FOR_CHILDREN])
    sys.argv[0] = script
    _execute(Path(script), device_type, argparse.Namespace(**ours), namespace)


def _execute(
    script: Path, device_type: str, ours: argparse.Namespace, namespace: dict[str, Any]
) -> None:
    prepare_megatron(device_type)
    if device_type == "cpu":
        user_code.rewrite_modules_in(script.resolve().parent)
        code = user_code.compile_for_cpu(script)
    else:
        code = compile(script.read_bytes(), script, "exec")
    after_import("megatron.core", lambda _: _patch(ours))
    after_import("megatron.training.arguments", functools.partial(_extend, ours, device_type))
    after_import("megatron.core.models.bert.bert_layer_specs", _give_bert_a_default_spec)
    namespace["__file__"] = str(script)
    exec(code, namespace)


def _patch(ours: argparse.Namespace) -> None:
    if not installed.mindspeed_is_loaded():  # which has its own attention, norms and Adam
        repairs.install("run")  # also without the flag, so that the flag changes no loss
    try:
        flags.apply(ours)
    except ValueError as error:
        raise UserError(str(error)) from None


def _give_bert_a_default_spec(specs: Any) -> None:
    """pretrain_bert.py imports TE's spec whatever its flags say, and without TE that raises."""
    if not installed.has_transformer_engine():
        specs.bert_layer_with_transformer_engine_spec = specs.bert_layer_local_spec


def _extend(ours: argparse.Namespace, device_type: str, megatron_arguments: Any) -> None:
    stock = megatron_arguments.add_megatron_arguments

    @functools.wraps(stock)
    def add_megatron_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser = flags.add_arguments(stock(parser))
        parser.set_defaults(**vars(ours), **_defaults(device_type))
        return parser

    megatron_arguments.add_megatron_arguments = add_megatron_arguments


def _defaults(device_type: str) -> dict[str, Any]:
    """Megatron turns two fusions on by default, whose kernels come with apex and with TE."""
    defaults: dict[str, Any] = {}
    if installed.mindspeed_is_loaded():  # which has kernels of its own for both
        return defaults
    if device_type != "cuda" or not installed.can_import("scaled_masked_softmax_cuda"):
        defaults["masked_softmax_fusion"] = False
    if device_type != "cuda" or not installed.has_transformer_engine():
        defaults["apply_rope_fusion"] = False
    if device_type == "cpu":  # on Ascend, torch_npu turns NCCL into HCCL
        defaults["distributed_backend"] = "gloo"
    return defaults


def _say_what_had_no_effect(ours: argparse.Namespace) -> None:
    if not flags.wants_fusion(ours):
        if "megatron.training.arguments" not in sys.modules:
            preflight.check(ours, fuses=False)
    elif not (first_run.any_layer_has_run() or stats()):  # a compiled layer shows only in stats
        problem = "nothing was fused: none of Megatron's parallel linear layers ran in this process"
        say_once(f"warning: {problem}", level=logging.WARNING)
    elif compare.has_seen_no_step():
        say_once("warning: --coc-compare saw no torch.optim optimizer step", level=logging.WARNING)
