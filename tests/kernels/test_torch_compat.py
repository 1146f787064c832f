"""torch's private names: each is there, and only one file knows them."""

import ast
import inspect
import pickle
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tp_layers.kernels import torch_compat as compat

from ranks import on_ranks

ROOT = Path(__file__).parents[2]
SOURCE = Path(compat.__file__).resolve()


@on_ranks(2)
def test_every_name_resolves():
    for name in compat.NAMES:
        assert getattr(compat, name) is not None
    x, lstm, world = torch.ones(2, requires_grad=True), nn.LSTM(1, 1), dist.group.WORLD
    x.register_hook(abs)
    x.register_post_accumulate_grad_hook(print)
    lstm.register_forward_hook(print)
    lstm.register_state_dict_pre_hook(print)
    lstm.register_buffer("unset", None)
    mesh = init_device_mesh("cpu", (2,))
    shards, replica = (distribute_tensor(torch.ones(2), mesh, [p]) for p in (Shard(0), Replicate()))

    def forget_compiled():
        module = nn.ReLU()
        module.compile(backend="eager")
        compat.forget_compiled(module)
        return not compat.is_compiled(module)

    def wrap_unscale():
        compat.wrap_unscale(lambda stock: found.append(stock) or stock)
        return "found_inf" in inspect.signature(found.pop()).parameters

    def wrap_clipping():
        compat.wrap_clipping(*[lambda stock: mock.Mock(wraps=stock)] * 2)
        nn.utils.clip_grad_norm_([x], 1.0)
        called = []
        compat.wrap_clipping(*[lambda spy: called.append(spy.called) or spy._mock_wraps] * 2)
        return called == [True, True]

    def set_local_tensor():
        compat.set_local_tensor(replica, torch.zeros(1), shards)
        return replica.full_tensor().tolist() == [0, 0]

    def in_forward_mode_ad():
        with torch.autograd.forward_ad.dual_level():
            inside = compat.in_forward_mode_ad()
        return inside and not compat.in_forward_mode_ad()

    def is_module_call():
        module = nn.Module()
        module.forward = lambda: compat.is_module_call(inspect.currentframe().f_back)
        return module() and hasattr(lstm, compat.LSTM_WEIGHTS_METHOD)

    def nvlink_matrix():
        try:
            return isinstance(compat.nvlink_matrix(), list)
        except RuntimeError as error:  # a build without CUDA
            return "detector" in str(error)

    def in_backward():
        leaf = torch.ones((), requires_grad=True)
        leaf.register_hook(lambda _: found.append(compat.in_backward()))
        leaf.backward()
        return found.pop() and not compat.in_backward()

    def has_saved_tensors_hooks():
        with torch.autograd.graph.save_on_cpu():
            inside = compat.has_saved_tensors_hooks()
        return inside and not compat.has_saved_tensors_hooks()

    def is_compiled():
        module = nn.Identity()
        module.compile()
        return compat.is_compiled(module)

    first, second = (x.sin().grad_fn for _ in range(2))
    found = []
    marked = torch.compiler.assume_constant_result(lambda: 0)
    results = {
        "is_view": compat.is_view(x[:1]) and not compat.is_view(x),
        "version": compat.version(torch.ones(1).add_(1)) == 1,
        "gradient_hooks": compat.gradient_hooks(x) == [abs],
        "post_accumulate_grad_hooks": compat.post_accumulate_grad_hooks(x) == [print],
        "sequence_nr": compat.sequence_nr(first) < compat.sequence_nr(second),
        "set_sequence_nr": compat.set_sequence_nr(first, 7) or compat.sequence_nr(first) == 7,
        "in_backward": in_backward(),
        "has_saved_tensors_hooks": has_saved_tensors_hooks(),
        "is_compiled": not compat.is_compiled(lstm) and is_compiled(),
        "forget_compiled": forget_compiled(),
        "in_forward_mode_ad": in_forward_mode_ad(),
        "wrap_unscale": wrap_unscale(),
        "wrap_clipping": wrap_clipping(),
        "parameters": compat.parameters(nn.Linear(1, 1, False))["bias"] is None,
        "buffers": compat.buffers(lstm) == {"unset": None},
        "children": compat.children(nn.Sequential(lstm, lstm)) == {"0": lstm, "1": lstm},
        "call_hooks": [*map(len, compat.call_hooks(lstm))] == [0, 1, 0, 0],
        "global_call_hooks": [*map(len, compat.global_call_hooks())] == [0, 0, 0, 0],
        "has_state_dict_hooks": compat.has_state_dict_hooks(lstm)
        and not compat.has_state_dict_hooks(nn.ReLU()),
        "lstm_weight_names": compat.lstm_weight_names(lstm) == [*compat.parameters(lstm)],
        "is_module_call": is_module_call(),
        "constant_when_compiled": vars(compat.constant_when_compiled(lambda: 0)) == vars(marked),
        "trust_side_effects": compat.trust_side_effects()(abs, -1) == 1,
        "device_types": "cpu" in compat.device_types(world),
        "backend_of": compat.backend_of(world, torch.device("cpu")).name() == "gloo",
        "timeout_of": compat.timeout_of(world, torch.device("cpu")) == timedelta(seconds=120),
        "symmetric_allocator": callable(compat.symmetric_allocator().empty_strided_p2p),
        "symmetric_workspaces": isinstance(compat.symmetric_workspaces(), dict),
        "nvlink_matrix": nvlink_matrix(),
        "rank_of": compat.rank_of(pickle.loads(pickle.dumps(mesh))) == dist.get_rank(),
        "local_tensor": compat.local_tensor(shards).shape == (1,),
        "wrap_local_tensor": compat.wrap_local_tensor(torch.ones(1), shards).shape == (2,),
        "set_local_tensor": set_local_tensor(),
    }
    functions = [n.name for n in ast.parse(SOURCE.read_text()).body if hasattr(n, "returns")]
    wrappers = {name for name in functions if name[0] != "_"} - {"optional", "dotted"}
    assert results == dict.fromkeys(wrappers, True)


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*(?<!__)", name) is not None


def torchs_members():
    """The private attributes of the objects that we get from torch."""
    kinds = torch.Tensor, DTensor, DeviceMesh, dist.ProcessGroup, torch.amp.GradScaler
    objects = *kinds, nn.LSTM(1, 1), nn.Parameter(), torch.ops.aten.add.default
    # Subclasses override the first two, and named tuples have the third.
    ours = {"_apply", "_load_from_state_dict", "_replace"}
    return {name for value in objects for name in dir(value) if is_private(name)} - ours


def private_names(source, members):
    tree = ast.parse(source)
    from_torch = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    from_torch.add(alias.asname or alias.name.split(".")[0])
                    yield from filter(is_private, parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = re.match(r"\w*", ast.unparse(node))[0]
            is_own = root == "self" and node.attr not in ("_parameters", "_buffers", "_modules")
            if root in from_torch or (node.attr in members and not is_own):
                yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            is_path = re.fullmatch(r"torch[\w.:]*[.:]_[A-Za-z][\w.:]*", text)
            if is_path or text in members:
                yield text


def test_no_other_file_uses_one():
    members = torchs_members()
    folders = ("kernels", "tp_layers", "models", "recipes")
    files = {file.resolve() for folder in folders for file in (ROOT / folder).rglob("*.py")}
    found = {str(file): {*private_names(file.read_text(), members)} for file in files - {SOURCE}}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._C.DispatchKey",
        "import torch.distributed as dist\ndist.distributed_c10d._world",
        "from torch.utils._pytree import tree_map",
        "from torch.distributed import _symmetric_memory",
        "importlib.import_module('torch.distributed._symmetric_memory')",
        "module._parameters",
        "x._version",
        "getattr(x, '_local_tensor')",
    ],
)
def test_the_search_sees(source):
    assert list(private_names(source, torchs_members()))


def test_heavy_modules_wait_for_their_first_use():
    program = """
import sys, torch
from tp_layers import ColumnParallelLinear, SequenceParallelLSTM
from tp_layers.kernels import coc_ops
coc_ops.all_gather_matmul(torch.ones(1, 3), torch.ones(3, 1), torch.ones(1, 1))
heavy = {"torch._dynamo", "torch.distributed.tensor", "torch.distributed._symmetric_memory"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
