"""Transformer Engine's (TE's) real Python code on CPU ranks, with torch for its CUDA kernels.

Its modules, autograd functions and collectives all run, so unpatched TE can be the oracle.
Megatron decides at import whether it has TE, so these ranks are a pool of their own.
"""

import enum
import functools
import importlib.machinery
import multiprocessing
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import ranks

FOLDER = Path(sys.prefix, "transformer-engine")  # `make setup` puts it there
_ABSENT = ("onnx", "onnxscript", "transformer_engine.pytorch.triton")
_ABSENT += ("transformer_engine.common.triton", "transformer_engine.pytorch.onnx_extensions")
_DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}
_OTHER_DTYPES = ["kByte", "kInt32", "kFloat4E2M1"]
_OTHER_DTYPES += [f"kFloat8{layout}" for layout in ("E4M3", "E5M2", "E8M0", "UE5M3")]
DType = enum.IntEnum("DType", [*_DTYPES, *_OTHER_DTYPES])
_pool = []


def with_te(body):
    """Runs the test's body on two ranks that have TE."""

    @functools.wraps(body)
    def test(**arguments):
        if not FOLDER.is_dir():
            pytest.skip("`make setup` installs Transformer Engine's classes")
        if not _pool:
            ours, theirs = zip(multiprocessing.Pipe(), multiprocessing.Pipe(), strict=True)
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=_serve, args=theirs, daemon=True)
            process.start()
            for pipe in theirs:
                pipe.close()
            _pool.extend((process, pipe) for pipe in ours)
        with mock.patch.object(ranks, "_pool", _pool):
            assert ranks.DIED not in ranks.run_ranks(2, body, **arguments)

    return test


def close_pool():
    with mock.patch.object(ranks, "_pool", _pool):
        ranks.close_pool()


def _serve(pipe, childs_pipe):
    """The second rank is a fork of the first, so that TE and Megatron are imported once."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        install()
        importlib.import_module("megatron_models")
    if os.fork() == 0:
        pipe.close()
        ranks._serve(childs_pipe)
        os._exit(0)
    childs_pipe.close()
    ranks._serve(pipe)


def install():
    """Call before Megatron is imported."""
    from tp_layers.kernels.import_hooks import after_import, rewrite_imports
    from tp_layers.models import enable_megatron_on_cpu
    from tp_layers.models.megatron_cpu.enable import for_cpu
    from tp_layers.models.overlay import Overlay

    enable_megatron_on_cpu()
    sys.path.append(str(FOLDER))
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0")  # load no library
    sys.meta_path.append(_Absent)
    rewrite_imports(
        lambda name, _: name.startswith("transformer_engine.pytorch"),
        lambda code, _: _is_cuda_on_cpu(for_cpu(code)),
    )
    after_import("transformer_engine.common", _load_no_extension)
    after_import("transformer_engine.pytorch.utils", _take_any_device)
    for name in _ABSENT[2:]:
        sys.modules[name] = _Absent.create_module(importlib.machinery.ModuleSpec(name, _Absent))
    sys.modules["transformer_engine.jax"] = None
    sys.modules["transformer_engine_torch"] = _kernels()
    from transformer_engine.pytorch.cpp_extensions import gemm
    from transformer_engine.pytorch.module import base

    base.torch = Overlay(torch, device=lambda kind, index=None: torch.device(kind))
    gemm.get_cublas_workspace = lambda *_: torch.empty(0)
    sys.modules["transformer_engine.pytorch.optimizers"] = None  # Megatron then takes torch's Adam


def _is_cuda_on_cpu(code):
    constants = (_is_cuda_on_cpu(c) if isinstance(c, type(code)) else c for c in code.co_consts)
    names = ("is_cpu" if name == "is_cuda" else name for name in code.co_names)
    return code.replace(co_names=tuple(names), co_consts=tuple(constants))


def _load_no_extension(common):
    common.load_framework_extension = lambda framework: None


def _take_any_device(utils):
    utils.canonicalize_device = lambda device: torch.device("meta" if device == "meta" else "cpu")


class _Absent:
    """Finds a mock for each module that TE imports and these tests never reach."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if any(f"{name}.".startswith(f"{absent}.") for absent in _ABSENT):
            return importlib.machinery.ModuleSpec(name, _Absent, is_package=True)
        return None

    @staticmethod
    def create_module(spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name)

    @staticmethod
    def exec_module(module):
        pass


def _kernels():
    kernels = mock.MagicMock(DType=DType, __name__="transformer_engine_torch")
    kernels.generic_gemm = _gemm
    kernels.layernorm_fwd, kernels.layernorm_bwd = _layernorm_fwd, _layernorm_bwd
    kernels.rmsnorm_fwd, kernels.rmsnorm_bwd = _rmsnorm_fwd, _rmsnorm_bwd
    backends = ["NVTE_No_Backend", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8"]
    kernels.NVTE_Fused_Attn_Backend = enum.IntEnum("NVTE_Fused_Attn_Backend", backends)
    kernels.__all__ = [name for name in dir(kernels) if not name.startswith("_")]
    return kernels


def _gemm(a, transpose_a, b, transpose_b, out, _, dtype, bias, _2, _3, _4, grad, *rest, **_5):
    """As cuBLAS reads its column-major arguments: op(b) op(a), in fp32."""
    accumulate, leading = rest[2], b.shape[:-1]
    a, b = a.flatten(0, -2).float(), b.flatten(0, -2).float()
    product = (b.T if transpose_b else b) @ (a.T if transpose_a else a)
    product = product if transpose_b else product.view(*leading, -1)
    bias_grad = b.sum(0).to(bias.dtype) if grad and bias is not None else None
    if bias is not None and not grad:
        product += bias
    if out is None:
        return product.to(_DTYPES[DType(int(dtype)).name]), bias_grad, None, None
    return out.add_(product) if accumulate else out.copy_(product), bias_grad, None, None


def _normalize(x, mean, inverse_deviation):
    return (x.float() - mean[:, None]) * inverse_deviation[:, None]


def _norm_fwd(x, gamma, beta, eps, zero_centered, centers):
    rows = x.flatten(0, -2)
    mean = rows.float().mean(1) * centers
    inverse_deviation = ((rows - mean[:, None]).square().mean(1) + eps).rsqrt()
    y = _normalize(rows, mean, inverse_deviation) * (gamma.float() + zero_centered) + beta
    return y.to(x.dtype).view(x.shape), mean, inverse_deviation


def _norm_bwd(dy, x, mean, inverse_deviation, gamma, zero_centered, centers):
    unit, rows = _normalize(x.flatten(0, -2), mean, inverse_deviation), dy.flatten(0, -2).float()
    scaled = rows * (gamma.float() + zero_centered)
    dx = scaled - unit * (scaled * unit).mean(1, True) - scaled.mean(1, True) * centers
    dx = (dx * inverse_deviation[:, None]).view(x.shape)
    return [g.to(x.dtype) for g in (dx, (rows * unit).sum(0), rows.sum(0))]


def _layernorm_fwd(x, gamma, beta, eps, out, quantizer, dtype, margin, zero_centered):
    return _norm_fwd(x, gamma, beta, eps, zero_centered, True)


def _layernorm_bwd(dy, x, mean, inverse_deviation, gamma, margin, zero_centered):
    return _norm_bwd(dy, x, mean, inverse_deviation, gamma, zero_centered, True)


def _rmsnorm_fwd(x, gamma, eps, out, quantizer, dtype, margin, zero_centered):
    y, _, inverse_deviation = _norm_fwd(x, gamma, 0, eps, zero_centered, False)
    return y, None, inverse_deviation


def _rmsnorm_bwd(dy, x, inverse_deviation, gamma, margin, zero_centered):
    mean = torch.zeros_like(inverse_deviation)
    return _norm_bwd(dy, x, mean, inverse_deviation, gamma, zero_centered, False)[:2]
