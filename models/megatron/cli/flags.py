"""The flags of a Megatron script: ours, and MindSpeed's with their nearest meanings."""

import argparse
from typing import Any

from tp_layers.kernels.log import say_once
from tp_layers.kernels.settings import CODECS
from tp_layers.models.megatron.cli import compare, preflight
from tp_layers.models.megatron.installed import mindspeed_is_loaded
from tp_layers.models.megatron.patch.api import patch_megatron


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of steps from 1 up, got {text!r}")
    return int(text)


_OURS: dict[str, dict[str, Any]] = {
    "--use-coc": {"action": "store_true", "help": "fuse the TP collectives with their matmuls"},
    "--coc-backend": {
        "help": "force a backend: npu, cuda, peer, triton, shm, pipeline, plain or reference"
    },
    "--coc-compress": {
        "choices": CODECS,
        "help": "round activations and their gradients to 8 bits while they travel, for slow links",
    },
    "--coc-keep-gathered": {
        "action": "store_true",
        "help": "keep the gathered input for backward: more memory, one gather fewer",
    },
    "--coc-compare": {
        "type": _steps,
        "metavar": "N",
        "help": "time N stock and N fused steps in turn, then go on as with --use-coc",
    },
}
_MINDSPEEDS: dict[str, dict[str, Any]] = {
    "--coc-parallel-num": {"type": int, "help": "chunks for each rank's rows (default: automatic)"},
    "--use-ascend-coc": {"action": "store_true", "help": "the same as --use-coc"},
    "--use-ascend-mc2": {"action": "store_true", "help": "--use-coc --coc-fused-kernel"},
    "--coc-fused-kernel": {
        "action": "store_true",
        "help": "ignore --coc-parallel-num, which would rule out the vendor's fused ops",
    },
    "--coc-mode": {
        "type": int,
        "choices": (-1, 0, 1, 2),
        "default": -1,
        "help": "0: stock layers; 1: the reference backend; 2 or -1: overlap",
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the flags, and patches Megatron when they are parsed. Fits `extra_args_provider`."""
    if "--use-coc" in parser._option_string_actions:
        return parser
    register(parser, with_mindspeeds=not mindspeed_is_loaded())
    parse = parser.parse_known_args  # parse_args goes through it too

    def parse_and_apply(*args: Any, **kwargs: Any) -> Any:
        parsed, rest = parse(*args, **kwargs)
        try:
            apply(parsed)
        except ValueError as error:
            parser.error(str(error))
        preflight.check(parsed, wants_fusion(parsed))
        return parsed, rest

    parser.parse_known_args = parse_and_apply  # type: ignore[method-assign]
    return parser


def register(parser: argparse.ArgumentParser, with_mindspeeds: bool) -> None:
    group = parser.add_argument_group("tp-layers")
    for flag, settings in (_OURS | _MINDSPEEDS if with_mindspeeds else _OURS).items():
        if flag not in parser._option_string_actions:
            group.add_argument(flag, **settings)


def wants_fusion(args: argparse.Namespace) -> bool:
    by_mindspeeds_flag = _mindspeeds_switch(args) and not mindspeed_is_loaded()
    return bool(args.use_coc or args.coc_compare or by_mindspeeds_flag)


def apply(args: argparse.Namespace) -> None:
    """Patches Megatron if the flags ask for it."""
    given = vars(args)
    if not wants_fusion(args):
        return
    if mindspeed_is_loaded() and (flag := _mindspeeds_switch(args)):
        raise ValueError(f"--use-coc cannot run beside MindSpeed's own {flag}: drop one of them")
    if given.get("coc_mode") == 0:
        say_once("--coc-mode 0 leaves every layer to stock")
        return
    chunks = given.get("coc_parallel_num")
    mindspeeds_default = chunks == 1 and mindspeed_is_loaded()
    if given.get("coc_fused_kernel") or given.get("use_ascend_mc2") or mindspeeds_default:
        chunks = None
    backend = args.coc_backend or ("reference" if given.get("coc_mode") == 1 else None)
    options = {
        "backend": backend,
        "chunks": chunks,
        "compress": args.coc_compress,
        "keep_gathered": args.coc_keep_gathered,
    }
    patch_megatron(**options)
    if args.coc_compare:
        compare.start(args.coc_compare, options)


def _mindspeeds_switch(args: argparse.Namespace) -> str | None:
    """MindSpeed's flag that turns the fusion on, if one was given."""
    flags = {"use_ascend_coc": "--use-ascend-coc", "use_ascend_mc2": "--use-ascend-mc2"}
    return next((flag for name, flag in flags.items() if vars(args).get(name)), None)
