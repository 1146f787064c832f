"""The attentions and MLPs in a recording.

A Row is a layer whose output reaches its block's output. Its Columns are the layers that its input
is computed from, and whose outputs reach nothing else.
"""

from typing import NamedTuple

from tp_layers.dtensor.rehearsal.recording import Recording
from tp_layers.dtensor.structure import ancestors, is_within


class Unit(NamedTuple):
    module: str  # the innermost that holds all its layers
    row: str
    columns: tuple[str, ...]
    inner: tuple[str, ...]  # those of them that follow another Column, as in latent attention
    sources: frozenset[str]  # all that the Row and these are computed from
    holders: tuple[str, ...]  # the modules whose code runs between its layers, and no others'
    kind: object  # equal for the units that are divided alike

    @property
    def linears(self) -> tuple[str, ...]:
        return *self.columns, self.row


def find_units(recording: Recording) -> list[Unit]:
    """In the order in which they run."""
    reached = [name for name in recording.inputs if name in recording.linears]
    blocks = {name: recording.block_of(name) for name in reached}
    rows = [n for n in reached if blocks[n] and n in recording.sources.get(blocks[n], ())]
    units = []
    for row in rows:
        columns: set[str] = set()
        frontier = [row]
        while frontier:
            sources = recording.sources[frontier.pop()]
            found = {n for n in sources if blocks.get(n) == blocks[row]} - columns - set(rows)
            columns |= found
            frontier += found
        if columns:
            units.append(_unit(recording, row, tuple(n for n in reached if n in columns)))
    claimed = [name for unit in units for name in unit.columns]
    return [unit for unit in units if all(claimed.count(name) == 1 for name in unit.columns)]


def _unit(recording: Recording, row: str, columns: tuple[str, ...]) -> Unit:
    module = next(at for at in ancestors(row) if all(is_within(name, at) for name in columns))
    inner = tuple(name for name in columns if recording.sources[name] & set(columns))
    sources = frozenset().union(*(recording.sources[name] for name in (row, *inner)))
    block = recording.block_of(row)
    own = frozenset(name.removeprefix(block) for name in sources if is_within(name, block))
    kind = recording.kinds[block], row.removeprefix(block), own
    around = dict.fromkeys(at for name in (row, *columns) for at in ancestors(name))
    holders = [at for at in around if is_within(at, module) and at in recording.arguments]
    inside = {name for name in recording.linears if is_within(name, module)}
    if module != block or inside == {row, *columns}:
        holders.append(module)
    return Unit(module, row, columns, inner, sources, tuple(holders), kind)
