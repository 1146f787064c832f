"""The backends, and the two classes that a new one extends."""

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.transport import Transport

__all__ = ["Backend", "Transport"]
