"""The table of repairs, and the upstream source of all that we replace."""

import ast
import hashlib
import importlib.util
import json
from pathlib import Path
from unittest import mock

import pytest
from megatron.core import package_info

from tp_layers.models import patch_model
from tp_layers.models.megatron.compat import repairs, table

from megatron_models import build, on_cpu_only, start, unrepaired
from ranks import on_ranks

VERSION = repairs.megatron_version()
KNOWN = json.loads(Path(__file__).with_name("upstream_sources.json").read_text())
FUSED = [
    *(f"tensor_parallel.layers:{side}ParallelLinear.forward" for side in ("Column", "Row")),
    "tensor_parallel.layers:LinearWithGradAccumulationAndAsyncCommunication",
    "tensor_parallel.layers:LinearWithFrozenWeight",
    "extensions.transformer_engine:TELinear.forward",
    "extensions.transformer_engine:TELayerNormColumnParallelLinear.forward",
]


def definitions(module, path):
    """The statements that define `path`, from the file: what is imported may be ours by now."""
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
    name, *rest = path.split(".")
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            relative = "." * node.level + node.module
            source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            found += definitions(source, path) if source.startswith("megatron.") else [node]
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            found.append(node)
        elif isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            found += [n for n in node.body if getattr(n, "name", None) in rest] if rest else [node]
    return found


def fingerprint(place):
    """Of the code alone: comments, docstrings and layout do not count."""
    module, path = place.split(":")
    nodes = definitions(f"megatron.core.{module}", path)
    assert nodes, f"{place} is gone"
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return hashlib.sha256("\n".join(map(ast.unparse, nodes)).encode()).hexdigest()[:12]


def test_the_source_that_we_replace_is_one_that_we_have_read():
    """When it fails, read upstream's change, adapt the repair or the fused forward, and add the
    new fingerprints to upstream_sources.json."""
    places = FUSED + [
        f"{repair.owner}{'.' if ':' in repair.owner else ':'}{repair.attribute}"
        for repair in table.REPAIRS
        if repairs.is_between(VERSION, *repair.versions)
    ]
    found = {place: fingerprint(place) for place in places}
    changed = {
        place: value
        for place, value in found.items()
        if value not in [release.get(place) for release in KNOWN.values()]
    }
    assert not changed, f"changed in {VERSION}:\n{json.dumps(changed, indent=2)}"
    assert list(KNOWN) == list(repairs.TESTED_VERSIONS)


@on_cpu_only
@on_ranks(1)
def test_the_report_shows_just_what_is_replaced():
    def values():
        return {repair: vars(repair.find_owner())[repair.attribute] for repair in current}

    start()
    current = [r for r in table.REPAIRS if repairs.is_between(VERSION, *r.versions)]
    model = build()
    report, ours = patch_model(model), values()
    with unrepaired():
        replaced = [repair for repair, stock in values().items() if stock is not ours[repair]]
        assert patch_model(model).repairs == {}
    assert replaced and report.repairs == {repair.name: repair.bug for repair in replaced}
    assert "  repaired: DotProductAttention.forward: ignores attention_backend" in str(report)


@pytest.mark.parametrize(
    "version, is_named", [(VERSION + "+1a2b3c", False), (VERSION + "rc0", True)]
)
def test_an_untested_version_is_named(version, is_named):
    with (
        unrepaired(),
        mock.patch.object(package_info, "__version__", version),
        mock.patch.object(repairs, "say_once") as said,
    ):
        repairs.install("this test")
        repairs.remove("this test")
    assert (f"megatron-core {version} is untested" in str(said.call_args_list)) == is_named


def test_a_repair_whose_target_is_gone_is_named():
    gone = table.Repair("utils", "renamed", ("0.12", None), "is wrong", lambda stock: stock)
    with (
        unrepaired(),
        mock.patch.object(table, "REPAIRS", (gone,)),
        mock.patch.object(repairs, "say_once") as said,
    ):
        repairs.install("this test")
        assert repairs.applied() == {}
        repairs.remove("this test")
    assert "has no utils.renamed" in said.call_args.args[0]
