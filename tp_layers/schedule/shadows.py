"""Running a module's own code while some of its parts answer differently."""

import contextlib
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def shadowed(module: object, **attributes: Any) -> Iterator[None]:
    """The instance's attributes hide its methods and its children, and leave both as they are."""
    own = vars(module)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    try:
        own.update(attributes)
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value
