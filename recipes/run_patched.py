"""Executing a script in this process, with Megatron prepared and patched as it is imported."""

import argparse
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from tp_layers.kernels.import_hooks import after_import
from tp_layers.models.megatron import installed
from tp_layers.models.megatron.cli import flags
from tp_layers.models.megatron.compat import repairs
from tp_layers.models.megatron_cpu import user_code
from tp_layers.models.prepare import prepare_megatron
from tp_layers.recipes.errors import UserError

FOR_CHILDREN = "TP_LAYERS_RUNNING"  # JSON: the script, the device type and our parsed flags


def run_in_child(namespace: dict[str, Any]) -> None:
    script, device_type, ours = json.loads(os.environ[FOR_CHILDREN])
    sys.argv[0] = script
    execute(Path(script), device_type, argparse.Namespace(**ours), namespace)


def execute(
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
