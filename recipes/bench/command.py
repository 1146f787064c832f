"""`tp-layers bench`."""

import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from tp_layers.kernels.compute.gemm import cpu_must_widen
from tp_layers.kernels.stats import busiest_backend, stats
from tp_layers.models.device import describe_device
from tp_layers.recipes.bench import layer_suites, link_suite, op_suite, report, transformers_suite
from tp_layers.recipes.bench.plot import plot
from tp_layers.recipes.bench.switches import compressed
from tp_layers.recipes.bench.timing import Variant, measure
from tp_layers.recipes.commands import Bench
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.launch import check_backend, default_ranks, launch, say
from tp_layers.recipes.parallel import start_megatron

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
_LAYERS = 2


class _Suite(NamedTuple):
    cases: Callable[..., Iterator[tuple[str, dict[str, Variant]]]]  # of a shape, dtype and device
    shapes: tuple[str, ...]
    against: str  # what the variant `torch` is


def bench(command: Bench) -> int:
    check_backend(command.backend)
    ranks = command.tp or default_ranks(command.device)
    if command.shapes and len(command.suites) != 1:
        raise UserError(
            "--shapes needs one suite, as in: tp-layers bench ops --shapes 1024x512x512"
        )
    for shape in command.shapes:
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", shape):
            raise UserError(f"a shape is three sizes, as in 1024x512x512; got {shape!r}")
        if command.suites[0] != "lstm" and int(shape.partition("x")[0]) % ranks:
            raise UserError(
                f"torch's collectives need the first size of {shape} to divide by {ranks}"
            )
    known = (*report.BASELINES, "gemm", *link_suite.VARIANTS, *report.DISPATCHERS)
    if unknown := set(command.variants) - set(known):
        raise UserError(f"unknown variant {unknown.pop()!r}: choose from {', '.join(known)}")
    if "torch" in command.variants:  # with experts, that is the faster of these
        command = replace(command, variants=(*command.variants, *report.DISPATCHERS))
    if "moe" in command.suites and {"step", "link"} & set(command.suites):
        raise UserError("the moe suite has process groups of its own: run it by itself")
    if "link" in command.suites or ("moe" in command.suites and command.interface):
        link_suite.check_arguments(command)
    return launch(functools.partial(_bench_on_rank, command), ranks, command.device)


def _suites(command: Bench, device: torch.device) -> dict[str, _Suite]:
    suites = {
        "ops": _Suite(op_suite.cases, op_suite.SHAPES, "torch's collective and matmul"),
        "mlp": _Suite(
            layer_suites.mlp_cases, layer_suites.MLP_SHAPES, "torch's collectives and matmuls"
        ),
        "lstm": _Suite(layer_suites.lstm_cases, layer_suites.LSTM_SHAPES, "nn.LSTM"),
        "transformers": _Suite(
            functools.partial(transformers_suite.cases, command.layers or _LAYERS),
            transformers_suite.SHAPES,
            "transformers' own tp_plan",
        ),
    }
    if "step" in command.suites or ("link" in command.suites and "step" in command.link_cases):
        start_megatron(device, dist.get_world_size())
        from tp_layers.recipes.bench import step_suite

        for name, layers in (("step", _LAYERS), ("link step", link_suite.LAYERS)):
            cases = functools.partial(step_suite.cases, command.model, command.layers or layers)
            suites[name] = _Suite(cases, step_suite.SHAPES, "stock Megatron")
    if "moe" in command.suites:
        start_megatron(device, dist.get_world_size(), ep=dist.get_world_size())
        from tp_layers.recipes.bench import moe_suite

        cases = functools.partial(moe_suite.cases, command.layers or _LAYERS)
        suites["moe"] = _Suite(cases, moe_suite.SHAPES, "stock Megatron's faster dispatcher")
    cases = functools.partial(transformers_suite.cases, command.layers or link_suite.LAYERS)
    suites["link transformers"] = suites["transformers"]._replace(cases=cases)
    return suites


def _bench_on_rank(command: Bench, device: torch.device) -> None:
    logging.getLogger("tp_layers").setLevel(logging.WARNING)
    os.environ.pop("TP_LAYERS_COMPRESS", None)  # it would reach the baselines too
    if command.backend:
        os.environ["TP_LAYERS_BACKEND"] = command.backend
    if command.coc_parallel_num:
        os.environ["TP_LAYERS_CHUNKS"] = str(command.coc_parallel_num)
    suites = _suites(command, device)
    machine = (
        f"{dist.get_world_size()} ranks, each {describe_device(device)}; torch {torch.__version__}"
    )
    say(machine)
    dtypes = _fair_dtypes(command, device)
    say(report.heading())
    rows = []
    for suite in command.suites:
        for name in [f"link {case}" for case in command.link_cases] if suite == "link" else [suite]:
            if name == "link exchange":
                found = _exchange_rows(command, device)
            else:
                on_link = suite == "link" or (suite == "moe" and bool(command.interface))
                found = _rows(command, suites[name], on_link, dtypes, device)
            for row in found:
                rows.append(row)
                say("\n".join([report.line(row), *report.link_lines(row)]))
    say("\n".join([*report.mean_lines(rows), "", report.LEGEND]))
    if dist.get_rank() == 0:
        out = Path(command.out)
        out.mkdir(parents=True, exist_ok=True)
        (out / "bench.json").write_text(
            json.dumps({"format": 1, "machine": machine, "rows": rows}, indent=1)
        )
        plot(rows, machine, out / "bench.png")
        say(f"wrote {out / 'bench.json'} and {out / 'bench.png'}")


def _exchange_rows(command: Bench, device: torch.device) -> Iterator[report.Row]:
    shape = "x".join(map(str, link_suite.EXCHANGE_SHAPE))
    labels = {"case": "exchange", "shape": shape, "dtype": "fp32"}
    labels |= {"against": "torch's all-gather", "backend": "pipeline"}
    for results, figures in link_suite.time_exchange(command, device):
        yield report.summarize_link(results, figures, **labels)


def _rows(
    command: Bench, suite: _Suite, on_link: bool, dtypes: tuple[str, ...], device: torch.device
) -> Iterator[report.Row]:
    for dtype, shape in itertools.product(dtypes, command.shapes or suite.shapes):
        torch.manual_seed(0)
        sizes = tuple(map(int, shape.split("x")))
        for case, variants in suite.cases(sizes, _DTYPES[dtype], device):
            if command.coc_compress != "off":
                variants = compressed(command.coc_compress, variants)
            labels = {"case": case, "shape": shape, "dtype": dtype, "against": suite.against}
            backend = _backend_of(variants["ours"])
            if on_link:
                time = link_suite.time_step if "gemm" in variants else link_suite.time_against_stock
                for results, figures in time(command, variants, device):
                    yield report.summarize_link(results, figures, **labels, backend=backend)
            else:
                wanted = ("ours", *(command.variants or variants))
                chosen = {key: variant for key, variant in variants.items() if key in wanted}
                results = report.with_faster_stock(measure(chosen, command.seconds, device))
                yield report.summarize(results, **labels, backend=backend)


def _fair_dtypes(command: Bench, device: torch.device) -> tuple[str, ...]:
    """Without instructions for a dtype torch's GEMM is so slow that it is no baseline."""
    slow = [
        name for name, dtype in _DTYPES.items() if device.type == "cpu" and cpu_must_widen(dtype)
    ]
    dtypes = command.dtypes or ("fp32" if "bf16" in slow else "bf16",)
    if not command.dtypes and "bf16" in slow:
        say("this CPU has no bf16 instructions, so the dtype is fp32, where the baseline is fair")
    for name in dtypes:
        if name in slow:
            say(f"this CPU has no {name} instructions: `torch` is no fair baseline")
    return dtypes


def _backend_of(ours: Variant) -> str | None:
    before = stats()
    ours()
    return busiest_backend(since=before)
