"""Hooks, and whatever else looks into a model from `parallelize`, see the unsharded tensors."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ranks import on_ranks
from unsharded import CLOSE, batch, decoder, full, grads, same_step, shaken, twins, with_lora


def first_tensor(values):
    return next(v for v in (values if isinstance(values, tuple) else [values]) if v is not None)


def observe(module, how, seen):
    """Returns what undoes it."""

    def keep(values):
        seen.append(first_tensor(values))

    if how == "output":
        return module.register_forward_hook(lambda m, args, output: keep(output)).remove
    if how == "input":
        return module.register_forward_pre_hook(
            lambda m, args, kwargs: keep((*args, kwargs.get("hidden_states"))), with_kwargs=True
        ).remove
    if how == "gradient":
        return module.register_full_backward_hook(lambda m, _, grad: keep(grad)).remove
    inner = module.forward
    module.forward = lambda *args, **kwargs: (keep(y := inner(*args, **kwargs)), y)[1]
    return lambda: delattr(module, "forward")


def step_with(model, name, how):
    seen = []
    undo = observe(model.get_submodule(name), how, seen)
    model.zero_grad()
    loss = model(**batch()).loss + sum(x.square().mean() for x in seen)
    loss.backward()
    undo()
    return loss, seen[0], grads(model)


@on_ranks(2)
def test_a_hook_anywhere_sees_and_trains_what_the_unsharded_models_does():
    inner = "self_attn self_attn.q_proj self_attn.k_norm mlp.act_fn mlp.down_proj"
    names = ["model.layers.0", "model.layers.1", "model.layers.1.input_layernorm", "lm_head"]
    names += [f"model.layers.0.{name}" for name in inner.split()]
    whole, ours = twins(decoder("qwen3", use_cache=False))
    cases = [(name, how) for name in names for how in ("output", "input")]
    cases += [(name, how) for name in names[::3] for how in ("gradient", "wrapper")]
    for name, how in cases:
        got, wanted = (step_with(model, name, how) for model in (ours, whole))
        torch.testing.assert_close(got, wanted, **CLOSE, msg=f"{how} of {name}")
    with FlopCounterMode(display=False):  # its hooks read no values
        assert "matmul_reduce_scatter" in same_step(whole, ours, batch())


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_hooks_on_fused_and_adapted_layers_under_checkpointing(reentrant):
    def steer(module, args, output):
        return output * torch.arange(output.shape[-1]).cos()

    whole, ours = twins(shaken(with_lora(decoder("phi3", use_cache=False))))
    for model in (whole, ours):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for block in model.get_base_model().model.layers:
            block.mlp.gate_up_proj.register_forward_hook(steer)
    same_step(whole, ours, batch())


@on_ranks(2)
def test_global_hooks_attentions_and_blocks_called_by_themselves():
    whole, ours = twins(decoder(attn_implementation="eager"))
    results = []
    for model in (whole, ours):
        seen = []
        with nn.modules.module.register_module_forward_hook(
            lambda m, args, output, seen=seen: seen.append(output) if type(m) == nn.Linear else None  # noqa: E721
        ):
            model(**batch())
        output = model(**batch(), output_attentions=True, output_hidden_states=True)
        mlp = model.model.layers[0].mlp
        observe(mlp.down_proj, "input", seen)
        mlp(torch.ones(2, 3, 24))
        results.append((seen, output.attentions, output.hidden_states, full(output.logits)))
    assert len(results[0][0]) == 16 and len(results[0][1]) == 2
    torch.testing.assert_close(results[1], results[0], **CLOSE)
