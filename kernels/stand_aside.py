"""Python started in the checkout's root finds this folder under the name `kernels`.

That name belongs to Hugging Face's package, which `transformers` imports.
"""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def stand_aside() -> None:
    root = Path(__file__).resolve().parent.parent
    spec = PathFinder.find_spec("kernels", [p for p in sys.path if Path(p).resolve() != root])
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'kernels'; ours is tp_layers.kernels")
    module = sys.modules["kernels"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
