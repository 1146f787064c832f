"""Before training: one message for all the flags that cannot work here, or would be ignored."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tp_layers.kernels.log import say_once
from tp_layers.models.device import best_device_type
from tp_layers.models.megatron import installed
from tp_layers.models.megatron.cli import compare


class Finding(NamedTuple):
    flag: str
    problem: str
    cure: str
    stops: bool = False  # the job would fail


class _Args:
    """A flag that this release of Megatron does not have reads as None."""

    def __init__(self, args: argparse.Namespace) -> None:
        vars(self).update(vars(args))

    def __getattr__(self, name: str) -> Any:
        return None


_OUR_OPTIONS = ("coc_backend", "coc_compress", "coc_keep_gathered")
_MINDSPEEDS_OPTIONS = ("coc_parallel_num", "coc_fused_kernel")  # which it reads itself, if loaded
# Flags that fail with the local spec. Then those that fail only if the library is missing too.
_NEED_TE_LAYERS = (
    *("delay_wgrad_compute", "defer_embedding_wgrad_compute"),
    *("fine_grained_activation_offloading", "use_te_activation_func"),
)
_NEED_TE = (
    *("tp_comm_overlap", "use_precision_aware_optimizer", "cpu_offloading_num_layers"),
    *("moe_permute_fusion", "moe_router_fusion", "qk_clip"),
)
_NEED_GPUS = (
    "use_megatron_fsdp",
    "use_torch_fsdp2",
    "optimizer_cpu_offload",
    "nccl_ub",
    "log_straggler",
    "record_memory_history",
)


def _flag(name: str) -> str:
    return "--use-nccl-ub" if name == "nccl_ub" else "--" + name.replace("_", "-")


def check(args: argparse.Namespace, fuses: bool) -> None:
    """Says what it finds, and exits if the job would fail. `fuses`: the patch was asked for."""
    found = list(_replace_what_is_absent(args)) if _is_megatrons(args) else []
    found += findings(args, fuses)
    if not found:
        return
    lines = [
        f"\n  {f.flag} {'cannot work' if f.stops else 'is ignored'}: {f.problem}. {f.cure}."
        for f in sorted(found, key=lambda finding: not finding.stops)
    ]
    if not any(finding.stops for finding in found):
        say_once("warning: before training," + "".join(lines), level=logging.WARNING)
        return
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Megatron's handler would print a stack
        time.sleep(60)  # torchrun ends this rank once the first has said it
    raise SystemExit("tp-layers: error: before training," + "".join(lines))


def findings(namespace: argparse.Namespace, fuses: bool) -> Iterator[Finding]:
    args = _Args(namespace)
    yield from _of_our_flags(args, fuses)
    if _is_megatrons(namespace):
        yield from _of_the_device(args)
        if args.transformer_impl == "local":
            yield from _of_the_local_spec(args)
        elif fuses:
            yield from _of_transformer_engine(args)
        yield from _of_bert(args)


def _is_megatrons(args: argparse.Namespace) -> bool:
    """MindSpeed gives many of Megatron's flags an implementation of its own."""
    return "transformer_impl" in args and not installed.mindspeed_is_loaded()


def _replace_what_is_absent(args: argparse.Namespace) -> Iterator[Finding]:
    if args.transformer_impl == "transformer_engine" and not installed.has_transformer_engine():
        args.transformer_impl = "local"
        problem = "Transformer Engine cannot be imported, so the local spec runs"
        yield Finding(
            "--transformer-impl transformer_engine", problem, "Pass --transformer-impl local"
        )
    if vars(args).get("distributed_backend") == "nccl" and best_device_type() == "cpu":
        args.distributed_backend = "gloo"
        yield Finding("--distributed-backend nccl", "a CPU uses gloo", "Drop it")


def _of_our_flags(args: _Args, fuses: bool) -> Iterator[Finding]:
    if not fuses:
        given = [name for name in _OUR_OPTIONS if getattr(args, name)]
        if not installed.mindspeed_is_loaded():
            given += [name for name in _MINDSPEEDS_OPTIONS if getattr(args, name)]
            if args.coc_mode in (1, 2):
                given.append("coc_mode")
        for name in given:
            yield Finding(_flag(name), "every layer is stock's", "Add --use-coc")
        return
    if args.tensor_model_parallel_size == 1 and (args.expert_model_parallel_size or 1) == 1:
        problem = "with one tensor-parallel rank there is no communication to hide"
        yield Finding("--use-coc", problem, "Raise --tensor-model-parallel-size")
    if args.coc_compare and _graphs_flag(args):
        problem = "a CUDA graph replays the same layers in every step"
        yield Finding("--coc-compare", problem, f"Compare without {_graphs_flag(args)}", True)
    needed = compare.WARM_UP + 2 * (args.coc_compare or 0)
    if args.coc_compare and args.train_iters and args.train_iters < needed:
        problem = f"it takes {needed} steps, and the job has {args.train_iters}"
        yield Finding("--coc-compare", problem, "Lower it, or raise --train-iters", True)


def _graphs_flag(args: _Args) -> str | None:
    if args.cuda_graph_impl not in (None, "none"):
        return "--cuda-graph-impl"
    older = ("enable_cuda_graph", "external_cuda_graph")
    return next((_flag(name) for name in older if getattr(args, name)), None)


def _of_the_device(args: _Args) -> Iterator[Finding]:
    device = best_device_type()
    if device != "cuda" and args.profile and not args.use_pytorch_profiler:
        cure = "Add --use-pytorch-profiler --tensorboard-dir FOLDER"
        yield Finding("--profile", "on its own it drives NVIDIA's Nsight", cure, True)
    if args.profile and args.use_pytorch_profiler and not args.tensorboard_dir:
        problem = "it has nowhere to write its trace"
        yield Finding("--use-pytorch-profiler", problem, "Add --tensorboard-dir FOLDER", True)
    if device == "cpu":
        flags = [_flag(name) for name in _NEED_GPUS if getattr(args, name)]
        if args.num_experts and args.moe_token_dispatcher_type == "flex":
            flags.append("--moe-token-dispatcher-type flex")
        for flag in filter(None, [*flags, _graphs_flag(args)]):
            shards = "Use --use-distributed-optimizer instead" if "fsdp" in flag else "Drop it"
            yield Finding(flag, "it needs a GPU", shards, True)
    if args.use_flash_attn and not args.use_legacy_models and args.transformer_impl == "local":
        problem = "only the legacy models read it"
        yield Finding("--use-flash-attn", problem, "Pass --attention-backend flash")


def _of_the_local_spec(args: _Args) -> Iterator[Finding]:
    has_te = installed.has_transformer_engine()
    problem = "it needs Transformer Engine"
    cure = "Drop it, or " + (
        "use --transformer-impl transformer_engine" if has_te else "install that, on NVIDIA GPUs"
    )
    stopping = [
        _flag(n) for n in (*_NEED_TE_LAYERS, *(() if has_te else _NEED_TE)) if getattr(args, n)
    ]
    if (args.context_parallel_size or 1) > 1:
        stopping.append("--context-parallel-size")
    if not has_te and args.cross_entropy_loss_fusion and args.cross_entropy_fusion_impl == "te":
        stopping.append("--cross-entropy-fusion-impl te")
    if args.fp4 and not has_te:
        stopping.append("--fp4-format")
    ignored = {
        "--fp8-format": args.fp8,
        "--fp8-param-gather": args.fp8_param_gather,
        "--fp4-format": has_te and args.fp4,
        "--tp-comm-overlap": has_te and args.tp_comm_overlap,
    }
    if args.moe_grouped_gemm and args.num_experts:
        # Only up to 0.16 has the local spec a grouped MLP, which needs the package grouped_gemm.
        has_one = hasattr(sys.modules.get("megatron.core.transformer.moe.experts"), "GroupedMLP")
        if best_device_type() == "cpu" or (has_one and not installed.can_import("grouped_gemm")):
            stopping.append("--moe-grouped-gemm")
        else:
            ignored["--moe-grouped-gemm"] = not has_one
    yield from (Finding(flag, problem, cure, True) for flag in stopping)
    yield from (Finding(flag, problem, cure) for flag, given in ignored.items() if given)


def _of_transformer_engine(args: _Args) -> Iterator[Finding]:
    keeping = {
        "--fp8-format": args.fp8,
        "--fp4-format": args.fp4,
        "--tp-comm-overlap": args.tp_comm_overlap,
        "--delay-wgrad-compute": args.delay_wgrad_compute,
    }
    for flag in filter(keeping.get, keeping):
        problem = f"the layers that {flag} acts on stay with Transformer Engine"
        yield Finding("--use-coc, for some layers,", problem, f"Drop {flag} to fuse them")


def _of_bert(args: _Args) -> Iterator[Finding]:
    """This script reads --spec in place of --transformer-impl."""
    if Path(sys.argv[0]).name != "pretrain_bert.py":
        return
    local = args.spec == ["local"] or not (args.spec or installed.has_transformer_engine())
    if local and getattr(args.attention_backend, "name", "") in ("flash", "fused"):
        problem = "BERT's model refuses it with the local spec"
        yield Finding("--attention-backend", problem, "Drop it", True)
    if args.mock_data:
        cure = "Pass --data-path, with --tokenizer-type BertWordPieceLowerCase and --vocab-file"
        yield Finding("--mock-data", "pretrain_bert.py has no mock data", cure, True)
