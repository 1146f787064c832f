"""What Megatron needs on any device that is not a GPU: it assumes Triton and a CUDA compiler."""

import importlib.util
import sys
from types import CodeType
from typing import Any
from unittest.mock import MagicMock

from tp_layers.kernels.import_hooks import after_import, rewrite_imports

_TRITON = ("", ".language", ".language.extra", ".runtime", ".tools", ".tools.tensor_descriptor")
_STAND_INS = {f"triton{suffix}": f"absent_triton{suffix}" for suffix in _TRITON}


def is_megatrons(name: str, file: str) -> bool:
    return name.partition(".")[0] == "megatron"


def prepare() -> None:
    """Call before Megatron is imported."""
    # Newer releases import Triton unguarded. Only they get the stand-in: torch would try to use it.
    if importlib.util.find_spec("triton") is None:
        for name in _STAND_INS.values():
            sys.modules[name] = MagicMock(__version__="0.0.0", __spec__=None)
        rewrite_imports(is_megatrons, lambda code, _: _without_triton(code))
    after_import("megatron.core.jit", _keep_eager)
    after_import("megatron.legacy.fused_kernels", _build_no_kernels)


def _without_triton(code: CodeType) -> CodeType:
    constants = (_without_triton(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    names = (_STAND_INS.get(name, name) for name in code.co_names)
    return code.replace(co_names=tuple(names), co_consts=tuple(constants))


def _keep_eager(jit: Any) -> None:
    """Megatron compiles small fusions, which would each need a compiler and seconds to build."""
    jit.jit_fuser = lambda function: function
    jit.enable_jit_fuser = lambda: None


def _build_no_kernels(fused_kernels: Any) -> None:
    """Its `load` calls nvcc."""
    fused_kernels.load = lambda args: None
