import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from tp_layers import SequenceParallelLSTM
from tp_layers.lstm.routes import ROUTES
from tp_layers.recipes.verify.layer_cases import TOLERANCES, check_lstm
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks

EXACT = Setting(dtype=torch.float64)
EVERYTHING = {"num_layers": 2, "bidirectional": True, "proj_size": 3, "batch_first": True}


@pytest.mark.parametrize("route", ROUTES)
@on_ranks(1, 2, 3, 4)
def test_equals_nn_lstm_on_shm(route):
    check = functools.partial(check_lstm, EXACT._replace(backend="shm"), route=route)
    for options in ({}, {"bias": False, "num_layers": 3}, {"bidirectional": True}, EVERYTHING):
        check(7, 3, 5, 10, **options)
        check(7, 4, 5, 12, [3, 7, 1, 6], **options)
    check(7, 3, 5, 10, [2, 5, 4], sequence_parallel=False, **EVERYTHING)
    check(1, 1, 1, 2)  # some ranks have no step, no sequence and no unit
    check(24, 8, 3, 2, num_layers=2)  # x is larger than the weights, so its gradient goes first


@pytest.mark.parametrize("backend", ["pipeline", "plain", "reference"])
@on_ranks(2, 3)
def test_equals_nn_lstm_through_messages(backend):
    at = EXACT._replace(backend=backend)
    for route in ROUTES:
        check_lstm(at._replace(chunks=2), 4, 5, 3, 7, [4, 1, 2, 4, 3], route=route, **EVERYTHING)
        check_lstm(at, 3, 6, 2, 6, sequence_parallel=False, route=route, bias=False)
        check_lstm(at, 1, 1, 1, 2, route=route)


@on_ranks(1, 3)
def test_lower_precisions_and_autocast():
    def with_autocast(model, *arguments):
        with torch.autocast("cpu"):
            y, state = model(*arguments)
        assert y.dtype == torch.bfloat16
        return y, state

    for route in ROUTES:
        check = functools.partial(check_lstm, route=route)
        for dtype in TOLERANCES:
            check(Setting(dtype=dtype), 9, 10, 20, 50, bidirectional=True)
            check(Setting(dtype=dtype), 5, 3, 20, 50, [5, 2, 3], **EVERYTHING)
        check(Setting(), 5, 3, 20, 50, call=with_autocast, tolerance=0.06, **EVERYTHING)


@on_ranks(2)
def test_a_state_larger_than_the_workspace():
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.07"
    for backend, route in itertools.product(("shm", "pipeline"), ROUTES):
        check_lstm(EXACT._replace(backend=backend), 3, 301, 4, 41, proj_size=35, route=route)
    check_lstm(EXACT, 2, 2, 700, 2, route="batch")  # one unit's weights are too wide for it


@on_ranks(2)
def test_frozen_weights():
    for route in ROUTES:
        for frozen in (
            ["weight_hh_l0", "bias_ih_l1", "weight_hr_l1"],
            ["weight_ih_l0", "weight_ih_l1_reverse"],
        ):
            check_lstm(EXACT, 4, 2, 3, 5, frozen=frozen, route=route, **EVERYTHING)
        check_lstm(EXACT, 4, 2, 3, 5, frozen=["weight_hh_l0"], route=route)


@on_ranks(3)
def test_a_state_carried_between_calls():
    def in_two_calls(model, x, state, lengths, steps):
        first, state = model(x[:4], state)
        second, state = model(x[4:], state)
        return torch.cat([first, second]), state

    for route in ROUTES:
        options = {"sequence_parallel": False, "num_layers": 2, "route": route}
        check_lstm(EXACT, 9, 2, 3, 5, call=in_two_calls, **options)


def seeded(call, *arguments):
    torch.manual_seed(3)
    return call(*arguments)


@on_ranks(1, 3)
def test_one_seed_gives_nn_lstms_weights_and_dropout():
    options = {"num_layers": 3, "dropout": 0.4, "bidirectional": True, "dtype": torch.float64}
    whole = seeded(lambda: nn.LSTM(3, 5, **options))
    x, lengths = torch.randn(7, 4, 3, dtype=torch.float64, requires_grad=True), [2, 7, 2, 5]
    unsorted = pack_padded_sequence(x, lengths, enforce_sorted=False)
    y = seeded(whole, x)[0]
    (dx,), padded = torch.autograd.grad(y.sum(), x), pad_packed_sequence(seeded(whole, unsorted)[0])
    for route in ROUTES:
        ours = seeded(lambda: SequenceParallelLSTM(3, 5, uneven=True, route=route, **options))  # noqa: B023
        got = seeded(ours, own := EXACT.share(x))[0]
        torch.testing.assert_close(got, EXACT.share(y))
        torch.testing.assert_close(torch.autograd.grad(got.sum(), own)[0], EXACT.share(dx))
        torch.testing.assert_close(seeded(ours, own, None, lengths)[0], EXACT.share(padded[0]))
        ours.sequence_parallel = False
        for packed in (unsorted, pack_padded_sequence(x, sorted(lengths, reverse=True))):
            torch.testing.assert_close(seeded(ours, packed), seeded(whole, packed))
    torch.testing.assert_close(ours.eval()(x), whole.eval()(x))
    assert not torch.allclose(whole(x)[0], y)


@on_ranks(2)
def test_copies_of_a_sequence_share_one_dropout_mask_whatever_the_seeds():
    torch.manual_seed(0)
    lstm = SequenceParallelLSTM(1, 4, 2, dropout=0.5, sequence_parallel=False, dtype=torch.float64)
    x = torch.randn(2, 2, 1, dtype=torch.float64, requires_grad=True)

    def seeded_by_rank(x):
        torch.manual_seed(dist.get_rank())
        return lstm(x)[0].sum(2)

    for lstm.route in ROUTES:
        torch.autograd.gradcheck(seeded_by_rank, x)


@on_ranks(4)
def test_conversions_and_memory():
    torch.manual_seed(0)
    whole, ours = nn.LSTM(5, 8, **EVERYTHING), SequenceParallelLSTM(5, 8, **EVERYTHING)
    ours.load_state_dict(whole.state_dict())
    back, x = ours.to_lstm(), torch.randn(2, 4, 5)
    torch.testing.assert_close(back.state_dict(), whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(back(x), whole(x))
    held = sum(
        p.untyped_storage().nbytes() for p in SequenceParallelLSTM.from_lstm(whole).parameters()
    )
    assert held * dist.get_world_size() == sum(p.nbytes for p in whole.parameters())


@on_ranks(2)
def test_packed_and_unbatched_inputs():
    torch.manual_seed(0)
    whole = nn.LSTM(3, 5, bidirectional=True, batch_first=True)
    ours = SequenceParallelLSTM.from_lstm(whole, sequence_parallel=False)
    packed = pack_sequence([torch.randn(n, 3) for n in (2, 5, 3, 5)], enforce_sorted=False)
    for ours.route, input in itertools.product(ROUTES, (packed, torch.randn(4, 3))):
        torch.testing.assert_close(ours(input), whole(input))


@on_ranks(1, 3)
def test_inference_and_an_empty_batch():
    torch.manual_seed(0)
    whole, x = nn.LSTM(3, 5, 2, bidirectional=True), torch.randn(6, 2, 3)
    ours, (y, state) = SequenceParallelLSTM.from_lstm(whole), whole(x)
    for ours.route in ROUTES:
        with torch.inference_mode():
            torch.testing.assert_close(ours(EXACT.share(x)), (EXACT.share(y), state))
        empty = ours(EXACT.share(x[:, :0]))[0]
        grads = torch.autograd.grad(empty.sum(), list(ours.parameters()))
        assert empty.shape[1:] == (0, 10) and not any(grad.any() for grad in grads)


@on_ranks(2)
def test_bad_arguments():
    lstm, x = SequenceParallelLSTM(3, 4), torch.ones(2, 2, 3)
    for arguments, message in [
        ((x[:0],), "at least one step"),
        ((x, None, [4, 0]), "between 1 and the 4 steps, got 0"),
        ((x, None, [4]), "lengths must be 2 integers"),
        ((x, (torch.ones(1, 2, 2), torch.ones(1, 2, 4))), r"hx\[0\] must have shape \[1, 2, 4\]"),
        ((x, torch.ones(1, 2, 4)), "hx must be a pair"),
        ((torch.ones(2, 2, 5),), "3 features"),
        ((x.double(),), "weight_ih_l0 must have dtype torch.float64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            lstm(*arguments)
    with pytest.raises(TypeError, match="nonlinearity"):
        SequenceParallelLSTM(3, 4, nonlinearity="relu")
    with pytest.raises(ValueError, match="proj_size"):
        SequenceParallelLSTM(3, 4, proj_size=4)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(lstm(x.requires_grad_())[0].sum(), x, create_graph=True)


@pytest.mark.parametrize("options", [{}, EVERYTHING])
@on_ranks(1, 2)
def test_the_gradient_of_padded_outputs_reaches_nothing_even_if_it_is_nan(options):
    def with_nan_for_padding(model, x, state, lengths, steps):
        y, state = model(x, state, lengths, steps)
        y.register_hook(lambda dy: dy.masked_fill(y == 0, torch.nan))
        return y, state

    for at, route in itertools.product((EXACT, Setting()), ROUTES):
        check_lstm(at, 6, 3, 4, 5, [2, 6, 3], call=with_nan_for_padding, route=route, **options)
