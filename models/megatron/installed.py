"""Which libraries work in this process, and which one a module belongs to."""

import importlib
import sys


def can_import(name: str) -> bool:
    try:
        importlib.import_module(name)
    except (ImportError, OSError, RuntimeError):  # the last two: installed without its libraries
        return False
    return True


def has_transformer_engine() -> bool:
    return can_import("transformer_engine.pytorch")


def mindspeed_is_loaded() -> bool:
    return "mindspeed" in sys.modules


def package_of(module_name: str) -> str:
    return module_name.partition(".")[0]
