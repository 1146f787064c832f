"""What is promised: the public names and signatures, the layering, and the docs' examples."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import ColumnParallelLinear

from ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC = (
    "tp_layers",
    "tp_layers.kernels",
    "tp_layers.kernels.coc_ops",
    "tp_layers.kernels.backends",
    "tp_layers.models",
)


def describe(value):
    """Its parameters with their defaults, for whatever has them."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def public_surface():
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value = getattr(module, name)
            is_ours = getattr(value, "__module__", "").startswith("tp_layers")
            yield f"{module.__name__}.{name}{describe(value) if is_ours else ''}"


def test_the_public_surface_is_as_promised():
    """Add to public_api.txt what the docs show. Removing or reordering in it breaks users."""
    assert list(public_surface()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_user_docs_show_every_public_name():
    text = "".join(page.read_text() for page in PAGES if page.name != "architecture.md")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    names = {line.partition("(")[0].rpartition(".")[2] for line in public_surface()}
    assert names - set(re.findall(r"\w+", code)) == set()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_docs_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_a_state_dict_of_format_1_loads():
    layer = ColumnParallelLinear(2, 1, bias=False)
    layer.load_state_dict(
        {"weight": torch.tensor([[3.0, 4.0]]), "_extra_state": torch.tensor([1, 0, 1])}
    )
    assert layer(torch.ones(1, 2)).item() == 7


FLOORS = ["kernels", "tp_layers", "models", "recipes"]


def modules_reached(source):
    """By an import of either form, or by name: `sys.modules`, `import_module` and the like."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            yield str(node.value)


def breaches(floor, source):
    def floor_of(name):
        package, folder, *_ = [*name.split("."), ""]
        if package == "megatron":
            return "models"
        if package != "tp_layers" or folder in ("", "backends"):  # our library and entry point
            return "kernels"
        return folder if folder in FLOORS else "tp_layers"

    return [n for n in modules_reached(source) if FLOORS.index(floor_of(n)) > FLOORS.index(floor)]


def sources(floor):
    """Not through tp_layers/'s links to the other floors."""
    files = (ROOT / floor).rglob("*.py")
    return [file for file in files if file.resolve().is_relative_to((ROOT / floor).resolve())]


def test_imports_run_one_way():
    found = {
        str(file.relative_to(ROOT)): names
        for floor in FLOORS
        for file in sources(floor)
        if (names := breaches(floor, file.read_text()))
    }
    assert found == {  # the package's two entrances
        "tp_layers/__init__.py": ["tp_layers.models.megatron.framework"],
        "tp_layers/__main__.py": ["tp_layers.recipes.cli.main"],
    }


@pytest.mark.parametrize(
    "floor, source",
    [
        ("kernels", "import megatron.core"),
        ("kernels", "sys.modules.get('megatron.core.parallel_state')"),
        ("kernels", "from tp_layers import linear"),
        ("tp_layers", "def f():\n    from megatron.core import parallel_state"),
        ("tp_layers", "from tp_layers import models"),
        ("models", "importlib.import_module(f'tp_layers.recipes.{name}')"),
    ],
)
def test_the_layering_test_sees(floor, source):
    assert breaches(floor, source)


def cycle_in(modules):
    """Among the files and folders of any one folder. `modules` has the source for each name."""
    graph = defaultdict(set)
    for name, source in modules.items():
        for reached in modules_reached(source):
            while reached and reached not in modules:
                reached = reached.rpartition(".")[0]
            # A package's own file only gathers names from those inside it.
            pairs = zip(name.split("."), reached.split("."), strict=False)
            depth = next((at for at, (a, b) in enumerate(pairs) if a != b), 0)
            if depth:
                importer, imported = (".".join(n.split(".")[: depth + 1]) for n in (name, reached))
                graph[importer].add(imported)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]


def test_no_files_or_folders_import_each_other():
    modules = {}
    for floor in FLOORS:
        for file in sources(floor):
            name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            modules[name if floor == "tp_layers" else f"tp_layers.{name}"] = file.read_text()
    assert cycle_in(modules) is None


def test_the_cycle_test_sees_files_and_folders():
    assert cycle_in({"p.a": "from p.b import x", "p.b": "def f():\n    from p import a"})
    folders = {"p.a.x": "import p.b.x", "p.b.x": "", "p.b.y": "load('p.a.y')", "p.a.y": ""}
    assert set(cycle_in(folders)) == {"p.a", "p.b"}
    assert cycle_in(folders | {"p.b.y": ""}) is None


def test_the_kernels_alone_default_to_megatrons_group():
    program = """
import sys, types
import torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from tp_layers.kernels import coc_ops

assert "megatron" not in sys.modules
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
alone = dist.new_group([0])
sys.modules["megatron.core.parallel_state"] = types.SimpleNamespace(
    get_tensor_model_parallel_group=lambda check_initialized: alone
)
assert coc_ops.all_gather_matmul(torch.ones(1, 3), torch.ones(3, 1), torch.ones(1, 1)) == 3
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_every_folder_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        ".".join(file.parent.relative_to(ROOT).parts) for floor in FLOORS for file in sources(floor)
    }
    assert set(listed) == {f if f.startswith("tp_layers") else f"tp_layers.{f}" for f in folders}


def test_help_does_not_import_torch():
    for arguments in (["--help"], ["train", "--help"], ["bench", "--help"]):
        command = [sys.executable, "-P", "-X", "importtime", "-m", "tp_layers", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "usage" in done.stdout and " torch\n" not in done.stderr


def test_the_checkout_does_not_hide_hugging_faces_kernels(tmp_path):
    (tmp_path / "kernels.py").write_text("OWNER = 'theirs'")
    program = f"import sys; sys.path.insert(1, {str(tmp_path)!r}); from kernels import OWNER"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def run_example(source):
    # The pool has set the group up, and goes on using it.
    with (
        mock.patch.object(dist, "init_process_group"),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        exec(compile(source, "example", "exec"), {"__name__": "__main__"})


EXAMPLES = {
    f"{page.relative_to(ROOT)} {number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_docs_examples_run(name):
    assert run_ranks(2, run_example, source=EXAMPLES[name]) == [None, None]
