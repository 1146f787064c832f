"""Replacing attributes of other libraries' classes and modules, reversibly."""

import contextlib
from typing import Any

_INHERITED = object()


class Replacements(contextlib.ExitStack):
    """`close()` puts back all that was replaced, except what another has replaced since."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(_restore, owner, name, value, vars(owner).get(name, _INHERITED))
        setattr(owner, name, value)


def _restore(owner: Any, name: str, ours: Any, original: Any) -> None:
    if vars(owner).get(name) is not ours:
        return
    if original is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
