"""Installs the repairs of table.py. Importing this does not import Megatron.

They are apart from the fused layers, so that stock and fused runs can share them.
"""

import logging
import re

from tp_layers.kernels.log import say_once
from tp_layers.models.replacements import Replacements

TESTED_VERSIONS = ("0.12.3", "0.16.1", "0.21.0")

_users: set[str] = set()
_replaced = Replacements()
_applied: dict[str, str] = {}


def install(user: str) -> None:
    """The repairs stay until every user has removed them."""
    if not _users:
        _apply()
    _users.add(user)


def is_used_by(user: str) -> bool:
    return user in _users


def remove(user: str) -> None:
    _users.discard(user)
    if not _users:
        _replaced.close()
        _applied.clear()


def applied() -> dict[str, str]:
    """The attributes that are replaced just now, each with the upstream bug."""
    return dict(_applied)


def megatron_version() -> str:
    """From its source, which may be a checkout that pip does not know. Without a commit's hash."""
    from megatron.core.package_info import __version__

    return __version__.partition("+")[0]


def is_between(version: str, first: str, last: str | None) -> bool:
    return _release(first) <= _release(version) <= _release(last or version)


def _release(version: str) -> list[int]:
    """0.16.1rc0 -> [0, 16]"""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _apply() -> None:
    from tp_layers.models.megatron.compat.table import REPAIRS

    version = megatron_version()
    if version not in TESTED_VERSIONS:
        tested = ", ".join(TESTED_VERSIONS)
        _warn(f"megatron-core {version} is untested; the tested versions are {tested}")
    for repair in REPAIRS:
        if not is_between(version, *repair.versions) or not repair.is_needed():
            continue
        try:
            owner = repair.find_owner()
            stock = getattr(owner, repair.attribute)
        except (ImportError, AttributeError):
            _warn(f"Megatron has no {repair.name}, so it is not repaired ({repair.bug})")
            continue
        _replaced.set(owner, repair.attribute, repair.replace(stock))
        _applied[repair.name] = repair.bug


def _warn(message: str) -> None:
    say_once(f"warning: {message}", level=logging.WARNING)
