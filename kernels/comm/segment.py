"""A file in shared memory that all ranks of a group map, and that no one else can find."""

import contextlib
import errno
import mmap
import os
import secrets
import shutil
import time
import weakref
from pathlib import Path

from tp_layers.kernels import settings
from tp_layers.kernels.comm.peers import Peers
from tp_layers.kernels.errors import BackendUnavailableError

_OP = "setting up shared memory"
_PREFIX = "tp-layers-"


class Segment:
    """`share` bytes for each rank: `wanted`, or as few as `least` if space is short.

    The file has a name only while it is empty and the ranks are opening it, so the memory goes
    with the last process, however that ends. Its pages are reserved before they are mapped, so
    a full file system is an error here and never a SIGBUS later.
    """

    def __init__(self, peers: Peers, wanted: int, least: int = 64 << 10) -> None:
        self._peers = peers
        self._directory = Path(settings.shm_directory())
        self._open_together()
        share, problem = 0, None
        if peers.rank == 0:
            try:
                share = self._reserve(wanted, least)
            except OSError as error:
                problem = f"{self._directory} has no room for a workspace ({error.strerror})"
        self.share: int = peers.exchange(_OP, share)[0]
        try:
            if self.share:
                self.memory = mmap.mmap(self._file, peers.size * self.share)
        except OSError as error:
            problem = f"cannot map shared memory ({error.strerror})"
        self._agree(problem)

    def is_alive(self, rank: int) -> bool:
        """Each rank locks one byte. The kernel drops the lock at death, and no fork inherits it."""
        try:
            self._lock(rank, exclusive=False)
        except OSError:
            return True
        return False

    def _lock(self, rank: int, exclusive: bool) -> None:
        import fcntl  # not on Windows

        fcntl.lockf(
            self._file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, rank
        )

    def _open_together(self) -> None:
        name = _PREFIX + secrets.token_hex(16)
        problem = None
        try:
            if self._peers.rank == 0:
                self._sweep()
                problem = self._open(name, os.O_CREAT | os.O_EXCL, "is not writable")
            name = self._peers.exchange(_OP, name)[0]
            if self._peers.rank != 0:
                problem = self._open(name, 0, "is not shared with rank 0")
            self._agree(problem)
        finally:
            with contextlib.suppress(OSError):
                (self._directory / name).unlink()

    def _open(self, name: str, flags: int, complaint: str) -> str | None:
        try:
            self._file = os.open(self._directory / name, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
            weakref.finalize(self, os.close, self._file).atexit = False
            self._lock(self._peers.rank, exclusive=True)
        except OSError as error:
            return f"{self._directory} {complaint} ({error.strerror})"
        return None

    def _sweep(self) -> None:
        """Removes the empty files of jobs whose ranks were all killed while opening them."""
        with contextlib.suppress(OSError):
            for path in self._directory.glob(_PREFIX + "?" * 32):
                status = path.lstat()
                if status.st_uid == os.getuid() and time.time() - status.st_mtime > 60:
                    path.unlink()

    def _reserve(self, wanted: int, least: int) -> int:
        # Half of what is free stays for other groups and for data loaders.
        fair = shutil.disk_usage(self._directory).free // (2 * self._peers.size)
        # Rounded down to a power of two, so that it rarely differs between runs: the size decides
        # how a call is cut into rounds, which changes the last bits of a sum.
        share = max(least, min(wanted, 1 << fair.bit_length() >> 1))
        while True:
            share -= share % 8192
            try:
                _allocate(self._file, self._peers.size * share)
                return share
            except OSError as error:
                share //= 2
                if error.errno != errno.ENOSPC or share < least:
                    raise
                os.ftruncate(self._file, 0)

    def _agree(self, problem: str | None) -> None:
        if objection := self._peers.first_objection(_OP, problem):
            raise BackendUnavailableError(objection)


def _allocate(file: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file, 0, size)
        return
    done = 0
    while done < size:
        done += os.pwrite(file, bytes(min(settings.MIB, size - done)), done)
