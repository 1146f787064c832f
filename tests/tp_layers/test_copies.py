"""from_lstm, to_lstm and the patch either carry over all that an LSTM does, or leave it alone."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tp_layers import ColumnParallelLinear, SequenceParallelLSTM
from tp_layers.kernels import FallbackWarning
from tp_layers.models import patch_model, unpatch_model

from ranks import on_ranks


class Doubling(nn.LSTM):
    def forward(self, input, hx=None):
        y, state = super().forward(input, hx)
        return 2 * y, state


def doubled(module, inputs, output):
    return 2 * output[0], output[1]


ADDITIONS = [
    ("a forward hook", lambda m: m.register_forward_hook(doubled)),
    ("a forward pre-hook", lambda m: m.register_forward_pre_hook(lambda _, x: 2 * x[0])),
    ("a backward hook", lambda m: m.register_full_backward_hook(lambda *_: None)),
    ("a backward pre-hook", lambda m: m.register_full_backward_pre_hook(lambda *_: None)),
    ("a state dict hook", lambda m: m.register_state_dict_pre_hook(lambda *_: None)),
    ("a gradient hook", lambda m: m.weight_ih_l0.register_hook(torch.sign)),
    ("a gradient hook", lambda m: m.bias_ih_l0.register_post_accumulate_grad_hook(print)),
    ("weight_hh_l0 is computed", lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5)),
    ("weight_hh_l0 is computed", lambda m: nn.utils.weight_norm(m, "weight_hh_l0")),
    ("weight_ih_l0 is computed", lambda m: nn.utils.spectral_norm(m, "weight_ih_l0")),
    ("has a parametrization", lambda m: parametrizations.weight_norm(m, "weight_hh_l0")),
    ("Doubling has its own forward", lambda m: setattr(m, "__class__", Doubling)),
    ("LSTM has its own forward", lambda m: setattr(m, "forward", m.forward)),
    ("holds mask", lambda m: m.register_buffer("mask", torch.ones(1))),
    ("in the same memory", lambda m: setattr(m, "bias_hh_l0", nn.Parameter(m.bias_ih_l0.data))),
]


def model_of(**modules):
    model = nn.ModuleDict(modules)
    model.config = SimpleNamespace(sequence_parallel=False)
    return model


def gradients(model, x):
    model.zero_grad()
    for lstm in model.values():
        x = lstm(x)[0]
    x.square().sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@on_ranks(1)
def test_an_lstm_that_does_more_than_its_weights_say_is_left_alone():
    warnings.simplefilter("ignore", FutureWarning)  # about the old weight_norm
    for reason, add in ADDITIONS:
        add(lstm := nn.LSTM(3, 4))
        with pytest.raises(ValueError, match=reason):
            SequenceParallelLSTM.from_lstm(lstm)
        report = patch_model(model := model_of(special=lstm, plain=nn.LSTM(3, 4)), lstm=True)
        assert model["special"] is lstm and reason in report.left["special"]
        assert report.swapped == ["plain"]
    SequenceParallelLSTM.from_lstm(type("OnlyANewName", (nn.LSTM,), {})(3, 4))


@on_ranks(2)
def test_shared_weights_stay_shared_there_and_back():
    torch.manual_seed(0)
    first, second = nn.LSTM(4, 2, bidirectional=True), nn.LSTM(4, 2)
    first.weight_hh_l0_reverse = first.weight_hh_l0
    second.weight_ih_l0 = first.weight_ih_l0
    whole, x = model_of(first=first, second=second), torch.randn(5, 3, 4)
    wanted = gradients(whole, x)

    patch_model(patched := copy.deepcopy(whole), lstm=True)
    options = {"sequence_parallel": False, "route": "batch"}
    converted, again = (
        model_of(
            **{name: SequenceParallelLSTM.from_lstm(m, **options) for name, m in whole.items()}
        )
        for _ in range(2)
    )
    assert not {*converted.parameters()} & {*again.parameters()}
    for model in (patched, converted, again):
        got = gradients(model, x)
        assert got.keys() == wanted.keys()
        for name, grad in wanted.items():
            sharding = model["first"].shardings[name.partition(".")[2]]
            torch.testing.assert_close(got[name], sharding.shard(grad, model["first"].group))
    compiled = torch.compile(converted["first"], fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), first(x))

    back = converted["first"].to_lstm()
    assert back.weight_hh_l0_reverse is back.weight_hh_l0
    unpatch_model(patched)
    torch.testing.assert_close(gradients(patched, x), wanted)


@on_ranks(1)
def test_a_weight_that_cannot_stay_shared_keeps_its_lstms_as_they_are():
    model = model_of(a=nn.LSTM(4, 4), b=nn.LSTM(4, 4), head=nn.Linear(4, 16))
    model["b"].weight_hh_l0 = model["a"].weight_hh_l0
    model["head"].weight = model["b"].weight_ih_l0
    assert patch_model(model, lstm=True).left == {
        "a": "its weight_hh_l0 is shared with b.weight_hh_l0",
        "b": "its weight_ih_l0 is shared with head.weight",
    }
    kept = SequenceParallelLSTM.from_lstm(model["a"])
    with pytest.raises(ValueError, match=r"weight_hh_l0 is shared .* another group, dtype"):
        SequenceParallelLSTM.from_lstm(model["b"], dtype=torch.float64)
    assert SequenceParallelLSTM.from_lstm(model["b"]).weight_hh_l0 is kept.weight_hh_l0


@on_ranks(1)
def test_a_hook_added_after_the_patch_is_not_lost_by_unpatching():
    patch_model(model := model_of(lstm=nn.LSTM(3, 4)), lstm=True)
    (hooked := model["lstm"]).register_forward_hook(doubled)
    with pytest.warns(FallbackWarning, match="stays sharded, since it has a forward hook"):
        unpatch_model(model)
    assert model["lstm"] is hooked


def test_from_linear_says_what_it_leaves_behind():
    for change, reason in [
        (lambda linear: linear.register_forward_hook(doubled), "forward hook"),
        (lambda linear: prune.l1_unstructured(linear, "weight", 0.5), "pruning"),
        (parametrizations.weight_norm, "parametrization"),
    ]:
        change(linear := nn.Linear(4, 4))
        with pytest.warns(UserWarning, match=reason):
            assert torch.equal(ColumnParallelLinear.from_linear(linear).weight, linear.weight)
    with warnings.catch_warnings(action="error"):
        ColumnParallelLinear.from_linear(nn.Linear(4, 4, bias=False))
