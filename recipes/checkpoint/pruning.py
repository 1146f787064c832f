"""Removing a run's old checkpoints, but none that is being read.

A reader holds a shared lock on the checkpoint's index. The system releases it if the reader dies.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from tp_layers.recipes.errors import print_warning
from tp_layers.recipes.run_folder import INDEX, RunFolder

if sys.platform != "win32":  # where an open file keeps its folder from being renamed
    import fcntl


def hold(folder: Path) -> int:
    """Keeps the checkpoint until the descriptor that this returns is closed."""
    descriptor = os.open(folder / INDEX, os.O_RDONLY)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def prune(run: RunFolder, keep: int) -> None:
    """Links are the user's: they stay, and so does a checkpoint that one of them points to."""
    linked = {os.path.realpath(path) for path in run.all_checkpoints.iterdir() if path.is_symlink()}
    own = [path for path in run.checkpoints() if path.is_dir() and not path.is_symlink()]
    for folder in own[:-keep]:
        if os.path.realpath(folder) not in linked:
            _remove(folder)


def remove_leftovers(run: RunFolder) -> None:
    for leftover in run.leftovers():
        if leftover.is_dir() and not leftover.is_symlink():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink()


def _remove(folder: Path) -> None:
    """Renames it first, so that a kill never leaves half a checkpoint under a whole one's name."""
    try:
        with contextlib.ExitStack() as held:
            if sys.platform != "win32" and (folder / INDEX).exists():
                index = held.enter_context((folder / INDEX).open("r+b"))  # NFS locks need the +
                try:
                    fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return  # it goes at a later save
                except OSError:
                    pass  # no locks here
            removed = folder.rename(folder.with_name(f"{folder.name}.removed"))
        shutil.rmtree(removed)
    except OSError as error:  # no reason to end a run
        print_warning(f"cannot remove {folder}: {error}")
