"""Finding the first division of each unit that its replay proves, and what else the audit allows.

A unit that no division fits keeps its weights sharded, and computes on all its features.
"""

import itertools
from collections import defaultdict
from typing import Any

from torch import nn

from tp_layers.dtensor import audit, dense
from tp_layers.dtensor.plan import NAMED, Decisions, parent_of
from tp_layers.dtensor.rehearsal.divisions import Division, Indivisible, divisions
from tp_layers.dtensor.rehearsal.recording import Recording, brief, parameter_names
from tp_layers.dtensor.rehearsal.replay import Replay, distinct_ranks
from tp_layers.dtensor.rehearsal.rest import add_rest, why_whole
from tp_layers.dtensor.rehearsal.units import Unit, find_units
from tp_layers.dtensor.sharding_plan import ShardingPlan
from tp_layers.dtensor.shares import Shares, of_blocks, width
from tp_layers.dtensor.structure import is_within
from tp_layers.dtensor.styles import FusedColwiseParallel, FusedRowwiseParallel


class Search:
    def __init__(self, model: nn.Module, ranks: int) -> None:
        self.model = model
        self.ranks = ranks
        self.recording = Recording(model)
        self.units = find_units(self.recording)
        self.options: dict[object, list[Division]] = {}  # by kind, the current one first
        self.reasons: dict[object, str] = {}  # why a kind has none left
        self.unwatched: set[object] = set()  # the kinds that only their replay can vouch for
        self.obstacles: dict[str, str] = {}
        self.shards_loss = True
        for unit in self.units:
            if unit.kind not in self.options:
                self._list_options(unit)
        self._prove_divisions()
        if self._objection(sequence_parallel=True) is not None:
            self._satisfy_audit()

    @property
    def divided(self) -> list[Unit]:
        return [unit for unit in self.units if self.options[unit.kind]]

    def decisions(self, units: list[Unit] | None = None) -> Decisions:
        """For the whole model, or for these units alone."""
        decisions = Decisions(obstacles=dict(self.obstacles), shards_loss=self.shards_loss)
        for unit in self.units if units is None else units:
            if self.options[unit.kind]:
                self._divide(unit, decisions)
            else:
                self._gather(unit, decisions)
            self._share_input(unit, decisions)
        if units is None:
            add_rest(self.model, self.recording, self.ranks, decisions)
        return decisions

    def _list_options(self, unit: Unit) -> None:
        self.options[unit.kind] = []
        try:
            for name in unit.linears:
                style = _gathering(unit, name)
                if name in self.recording.read:
                    raise Indivisible(f"it reads the weight of {name.rpartition('.')[2]}")
                if reason := style.why_not(self.recording.linears[name], self.ranks):
                    raise Indivisible(reason)
            self.options[unit.kind] = divisions(self.recording, unit, self.ranks)
        except Indivisible as error:
            self.reasons[unit.kind] = str(error)

    def _give_up(self, unit: Unit, reason: str) -> None:
        self.options[unit.kind] = []
        self.reasons[unit.kind] = reason

    def _divide(self, unit: Unit, decisions: Decisions) -> None:
        division = self.options[unit.kind][0]
        block = self.recording.block_of(unit.row)
        is_watched = unit.kind not in self.unwatched and not division.local_heads
        styles = {
            name: _dividing(self.recording.linears[name], division.shares[name[len(block) :]])
            for name in unit.columns
        }
        shares = division.shares[unit.row[len(block) :]]
        is_even = shares == of_blocks([sum(map(width, shares))], self.ranks)
        styles[unit.row] = FusedRowwiseParallel().changed(shares=None if is_even else shares)
        is_watched &= not unit.inner and all(style.shares is None for style in styles.values())
        for name, style in styles.items():
            decisions.styles[name] = style.changed(
                is_inner=name in unit.inner, is_watched=is_watched
            )
        decisions.cuts |= {block + name: cut for name, cut in division.cuts.items()}
        decisions.local_heads |= {block + name: told for name, told in division.local_heads.items()}
        decisions.is_coupled |= not all(is_within(name, block) for name in unit.sources)

    def _gather(self, unit: Unit, decisions: Decisions) -> None:
        for name in unit.linears:
            style = _gathering(unit, name)
            reason = why_whole(self.recording, name, style, self.ranks)
            if reason is None:
                decisions.styles[name] = style
            decisions.notes[name] = reason or self.reasons[unit.kind]

    def _share_input(self, unit: Unit, decisions: Decisions) -> None:
        """Finds the module whose own input some of the Columns are given."""
        recording = self.recording
        decisions.known.update(map(parent_of, unit.linears))
        parent = parent_of(unit.columns[0])
        inside = [n for other in self.units for n in other.linears if is_within(n, parent)]
        if parent in recording.kinds or parent not in recording.arguments:
            return
        if any(parent_of(name) != parent or name not in unit.linears for name in inside):
            return
        given = recording.arguments[parent].get(parameter_names(recording.modules[parent])[0])
        takers = [n for n in inside if n in unit.columns and recording.inputs[n][0] is given]
        if shorts := [name.rpartition(".")[2] for name in takers if name in decisions.styles]:
            decisions.parents[parent] = shorts

    def _plan(self, sequence_parallel: bool) -> ShardingPlan:
        return ShardingPlan.of(self.model, self.decisions(), self.ranks, sequence_parallel, None)

    def _prove_divisions(self) -> None:
        while True:
            self._give_up_on_mixed_gradients()
            if not self.divided or (failure := self._mismatch()) is None:
                return
            unit, error = failure
            self.options[unit.kind].pop(0)
            self.reasons[unit.kind] = f"if it were divided over the ranks, {error}"

    def _mismatch(self) -> tuple[Unit, str] | None:
        plan = self._plan(sequence_parallel=False)
        for rank in distinct_ranks(plan):
            for scene in self.recording.scenes:
                replay = Replay(self.recording, scene, plan, rank)
                try:
                    replay.compare()
                except Exception as error:
                    is_ours = isinstance(error, ValueError) and str(error).startswith("it ")
                    return self._culprit(replay), str(error) if is_ours else "its code would raise"
        return None

    def _culprit(self, replay: Replay) -> Unit:
        """The unit that was running, or else the last that may have handed on its own heads."""
        running = self.recording.running
        for unit in self.divided:
            if unit.row in running or set(unit.holders) & set(running):
                return unit
        started = [unit for unit in self.divided if replay.calls[unit.columns[0]]] or self.divided
        inside = [unit for unit in started if unit.module in running and not replay.calls[unit.row]]
        attentions = [unit for unit in started if self.options[unit.kind][0].heads]
        return (inside or attentions or started)[-1]

    def _give_up_on_mixed_gradients(self) -> None:
        """Between its Columns and its Row, a rank has only its part of each gradient. Whatever gets
        such a part must be divided or summed, and must not also get a whole gradient."""
        consumers = defaultdict(set)
        for consumer, sources in self.recording.sources.items():
            for source in sources:
                consumers[source].add(consumer)
        while True:
            divided = self.divided
            partial = {name for unit in divided for name in (unit.row, *unit.inner)}
            handled = {name for unit in divided for name in self._handled_by(unit)}
            for unit in divided:
                for name in sorted(unit.sources):
                    if name not in handled or consumers[name] - partial:
                        short = ".".join(name.split(".")[-2:])
                        self._give_up(unit, f"it shares {short} with code that is not divided")
            if self.divided == divided:
                return

    def _handled_by(self, unit: Unit) -> list[str]:
        block = self.recording.block_of(unit.row)
        holders = unit.holders
        parameters = [block + name for name in self.options[unit.kind][0].cuts]
        inside = [name for name in parameters if any(is_within(name, at) for at in holders)]
        return [*unit.columns, *inside]

    def _objection(self, sequence_parallel: bool) -> tuple[Replay, str] | None:
        plan = self._plan(sequence_parallel)
        for scene in self.recording.scenes:
            replay = Replay(self.recording, scene, plan, 0)
            try:
                replay.watch()
            except Exception as error:
                return replay, brief(audit.problem_in(error))
        return None

    def _satisfy_audit(self) -> None:
        """What is still objected to after this is refused at the model's first call."""
        while (objection := self._objection(sequence_parallel=False)) is not None:
            replay, _ = objection
            head = replay.sharded_head
            if head is not None and (replay.calls[head] or not self.divided):
                self.shards_loss = False
            elif self.divided and (unit := self._culprit(replay)).kind not in self.unwatched:
                self.unwatched.add(unit.kind)
            elif head is not None:
                self.shards_loss = False
            else:
                return
        while (objection := self._objection(sequence_parallel=True)) is not None:
            replay, problem = objection
            if replay.region is None or replay.region in self.obstacles:
                return
            self.obstacles[replay.region] = problem


def _gathering(unit: Unit, name: str) -> Any:
    return NAMED["rowwise_split_input" if name == unit.row else "colwise_gather_output"]


def _dividing(module: nn.Module, shares: Shares) -> Any:
    """A Column with `blocks`, if that says the same. The audit can follow those."""
    edges = [start for start, _ in shares[0]] + [dense.out_features(module)]
    blocks = [stop - start for start, stop in itertools.pairwise(edges)]
    if of_blocks(blocks, len(shares)) != shares:
        return FusedColwiseParallel().changed(shares=shares)
    return FusedColwiseParallel(blocks=len(blocks) if len(set(blocks)) == 1 else blocks)
