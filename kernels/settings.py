"""The TP_LAYERS_* environment variables, each read when it is needed."""

import functools
import math
import os
import tempfile

MIB = 1 << 20
CODECS = ("int8",)
SCHEDULES = ("off", "wgrad", "regather", "stretch")  # each includes those before it

# os.environ.get raises and catches twice for an unset name. For the settings that every call
# reads, that would be a tenth of a small call's time. So this looks into the dict behind it.
_variables: dict[object, object] = vars(os.environ)["_data"]
_key = functools.cache(os.environ.encodekey)


def _read(name: str) -> str | None:
    return (os.environ[name] or None) if _key(name) in _variables else None


def _positive(name: str, kind: type[int] | type[float]) -> float | None:
    text = _read(name)
    if not text:
        return None
    try:
        if 0 < (value := kind(text)) < math.inf:
            return value
    except ValueError:
        pass
    noun = "integer" if kind is int else "number"
    raise ValueError(f"{name} must be a positive {noun}, got {text!r}")


def backend() -> str | None:
    return _read("TP_LAYERS_BACKEND")


def chunks() -> int | None:
    count = _positive("TP_LAYERS_CHUNKS", int)
    return None if count is None else int(count)


def compress() -> str | None:
    text = _read("TP_LAYERS_COMPRESS")
    return text and checked_codec(text, "TP_LAYERS_COMPRESS")


_OF_CALLS = frozenset(_key(f"TP_LAYERS_{name}") for name in ("CHUNKS", "COMPRESS", "BACKEND"))


def any_for_calls() -> bool:
    """Whether `chunks`, `compress` or `backend` may have a value."""
    return not _variables.keys().isdisjoint(_OF_CALLS)


def checked_codec(codec: str | None, name: str = "compress") -> str | None:
    if codec is not None and codec not in CODECS:
        raise ValueError(f'{name} must be "int8" if it is set, got {codec!r}')
    return codec


def check() -> bool:
    return _read("TP_LAYERS_CHECK") not in (None, "0")


def timeout() -> float | None:
    return _positive("TP_LAYERS_TIMEOUT", float)


def workspace_bytes(device_type: str) -> int:
    """A rank's share. Accelerators get more, since their GEMMs need thicker pieces."""
    default = 16 if device_type == "cpu" else 256
    return int((_positive("TP_LAYERS_WORKSPACE_MB", float) or default) * MIB)


def shm_directory() -> str:
    default = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return os.path.expanduser(_read("TP_LAYERS_SHM_DIR") or default)


def tune() -> bool | None:
    return _switch("TP_LAYERS_TUNE")


def _switch(name: str) -> bool | None:
    text = _read(name)
    if text not in (None, "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {text!r}")
    return None if text is None else text == "1"


def schedule() -> str | None:
    """How much of the schedule across layers must run. None: what helps."""
    text = _read("TP_LAYERS_SCHEDULE")
    if text is not None and text not in SCHEDULES:
        raise ValueError(f"TP_LAYERS_SCHEDULE must be one of {', '.join(SCHEDULES)}, got {text!r}")
    return text


def schedule_bytes() -> int | None:
    """The most that deferred work may hold."""
    size = _positive("TP_LAYERS_SCHEDULE_MB", float)
    return None if size is None else int(size * MIB)


def takes_experts() -> bool:
    return _switch("TP_LAYERS_EXPERTS") is not False


def has_one_queue(device_type: str) -> bool:
    """Then kernels start in the order of their launch: none can pass a transfer that has to wait.

    Megatron asks for it, so that its transfers start before the GEMMs that are to hide them.
    """
    return device_type == "cuda" and _read("CUDA_DEVICE_MAX_CONNECTIONS") == "1"


def cache_directory() -> str:
    caches = _read("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(_read("TP_LAYERS_CACHE_DIR") or os.path.join(caches, "tp-layers"))
