import pytest
import torch

from tp_layers.models.attention import attend, attend_in_window


def saved_bytes(length, dropout, value_channels):
    sizes, q = [], torch.randn(length, 1, 2, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        attend(q, q, q[..., :value_channels], dropout)
    return max(sizes)


@pytest.mark.parametrize("dropout, channels", [(0.0, 4), (0.1, 4), (0.0, 2)])
def test_nothing_saved_grows_with_the_square_of_the_context(dropout, channels):
    assert saved_bytes(2048, dropout, channels) <= 4 * saved_bytes(512, dropout, channels)


@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"visible": torch.arange(600).view(1, 1, 1, -1) % 3 > 0}]
)
def test_attention_by_blocks_equals_the_whole(options):
    q, k, v = (torch.randn(600, 1, heads, 4, requires_grad=True) for heads in (4, 2, 2))
    outputs = [attend(q, k, v, dropout, **options) for dropout in (0.0, 1e-30)]
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.square().sum(), (q, k, v))) for y in outputs), atol=1e-4, rtol=0
    )


def test_new_queries_see_all_that_is_cached():
    q, k, v = torch.randn(3, 7, 2, 2, 4)
    for new in (1, 3):
        torch.testing.assert_close(attend(q[-new:], k, v), attend(q, k, v)[-new:])


@pytest.mark.parametrize(
    "queries, keys, window, dropout",
    [(600, 600, 7, 0), (700, 700, 300, 1e-30), (9, 9, 9, 0), (1, 9, 4, 0), (258, 300, 60, 0)],
)
def test_a_window_by_blocks_equals_one_mask(queries, keys, window, dropout):
    q = torch.randn(queries, 1, 4, 4, requires_grad=True)
    k, v = (torch.randn(keys, 1, 2, 4, requires_grad=True) for _ in "kv")
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    outputs = (
        attend_in_window(q, k, v, window, dropout),
        attend(q, k, v, visible=(behind >= 0) & (behind < window)),
    )
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.square().sum(), (q, k, v))) for y in outputs), atol=1e-4, rtol=0
    )


def test_what_a_window_saves_grows_with_the_context_and_not_its_square():
    def saved(length):
        storages, q = {}, torch.randn(length, 1, 2, 4, requires_grad=True)

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            attend_in_window(q, q, q, 256)
        return sum(storage.nbytes() for storage in storages.values())

    assert saved(4096) < 2 * saved(1024)  # most of it is the one mask
