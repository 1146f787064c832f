"""One backward pass's weight gradients, queued to run while it would otherwise wait for the link.

An accelerator's host cannot see whether a transfer has arrived. So the queue goes by a model, on
every device: a clock that counts multiplications, and a link that is just as fast as the layers
ahead need. On a faster link the same order has no waits either. The model decides only when a
rank runs a GEMM. It changes no number, and never the order in which transfers start.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tp_layers.kernels import settings, torch_compat
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule.lookahead import Lookahead, Node

HELD_MATRICES = 6  # by default, deferred work may hold so many [tokens, width]


class Transfer(NamedTuple):
    pending: Pending[Any]
    due: float = 0  # when it arrives, on the model's clock


@dataclass(eq=False)
class Job:
    """A part of one weight gradient."""

    owner: Node
    run: Callable[[], None]
    work: int
    nbytes: int  # that are freed when it has run
    due: float  # when its operands arrive


class Backlog:
    def __init__(self) -> None:
        self.ahead = Lookahead()
        self.kept: dict[object, object] = {}  # what one node leaves for a later one
        self._jobs: deque[Job] = deque()
        self._nbytes = 0
        self._now = 0.0
        self._link_is_free = 0.0
        self._pace = 0.0  # the clock's ticks for an element on the link

    def enter(self, node: Node) -> None:
        """One of our matmuls' nodes begins to run."""
        self.ahead.move_to(node, node.use.chunks)
        nodes = node, *self.ahead.upcoming
        work = sum(2 * each.use.work(each.rows) for each in nodes)
        self._pace = work / max(1, sum(each.use.traffic(each.rows) for each in nodes))

    def worked(self, work: int) -> None:
        self._now += work

    def started(self, pending: Pending[Any], elements: int, lead: int = 0) -> Transfer:
        """`lead` is the work that has been counted since its first piece left."""
        begins = max(self._link_is_free, self._now - lead)
        self._link_is_free = begins + self._pace * elements
        return Transfer(pending, self._link_is_free)

    def before_start(self, like: Tensor, work: int = 0) -> None:
        """Before a transfer starts, which is once `work` has been done."""
        if settings.has_one_queue(like.device.type):
            self._fill(self._link_is_free - work, self._link_is_free)

    def wait(self, transfer: Transfer) -> Any:
        self._fill(transfer.due, transfer.due)
        return transfer.pending.wait()

    def defer(self, jobs: list[Job], most_bytes: int | None) -> None:
        self._jobs += jobs
        self._nbytes += sum(job.nbytes for job in jobs)
        while most_bytes is not None and self._nbytes > most_bytes:
            self._run(self._jobs.popleft())

    def complete(self, owner: Node) -> None:
        for job in [job for job in self._jobs if job.owner is owner]:
            self._jobs.remove(job)
            self._run(job)

    def _fill(self, until: float, latest_operands: float) -> None:
        jobs = self._jobs
        while jobs and self._now < until and jobs[0].due <= latest_operands:
            self._run(jobs.popleft())
        self._now = max(self._now, until)

    def _run(self, job: Job) -> None:
        self._now = max(self._now, job.due) + job.work
        self._nbytes -= job.nbytes
        job.run()

    def _end(self) -> None:
        self.ahead = Lookahead()
        self.kept.clear()


# The running backward pass alone holds its backlog, so an exception drops all that was queued.
_backlogs = weakref.WeakValueDictionary[tuple[int, int], Backlog]()


def running_backlog(group: Group) -> Backlog | None:
    """A backward pass within another, as in a reentrant checkpoint, has one of its own."""
    return _backlogs.get((torch_compat.graph_task_id(), id(group.communicator)))


def backlog_of(group: Group) -> Backlog:
    backlog = running_backlog(group)
    if backlog is None:
        backlog = Backlog()
        _backlogs[torch_compat.graph_task_id(), id(group.communicator)] = backlog
        torch_compat.autograd_engine.queue_callback(backlog._end)
    return backlog
