"""Draws rows of several benchmarks in one picture, as the README's.

python scripts/plot.py docs/bench.png TITLE  LABEL bench.json ROW  LABEL bench.json ROW ...
"""

import json
import sys
from pathlib import Path

from tp_layers.recipes.bench.plot import plot

out, title, *chosen = sys.argv[1:]
rows = [
    json.loads(Path(file).read_text())["rows"][int(index)] | {"label": label}
    for label, file, index in zip(chosen[::3], chosen[1::3], chosen[2::3], strict=True)
]
plot(rows, title, Path(out))
