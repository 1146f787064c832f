"""What programs do with a model's parameters and logits, against the unsharded model."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from ranks import on_ranks
from unsharded import CLOSE, batch, decoder, grads, same_step, shaken, twins, weights, with_lora


def own_loss(model, inputs):
    output = model(**inputs)
    logits, labels = output.logits, inputs["labels"]
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == labels).float().mean()
    shifted = logits[:, :-1].contiguous().float().view(-1, logits.shape[-1])
    loss = nn.functional.cross_entropy(shifted, labels[:, 1:].flatten(), label_smoothing=0.1)
    return output.loss + loss + logits.float().logsumexp(-1).mean() + accuracy


def own_head(model, inputs):
    hidden = model.model(inputs["input_ids"]).last_hidden_state
    logits = nn.functional.linear(hidden, model.lm_head.weight)
    last = hidden[:, -1] @ model.get_output_embeddings().weight.T
    assert type(logits) is type(last) is torch.Tensor
    return logits.square().mean() + last.logsumexp(-1).mean() + model(**inputs).loss


def with_penalties(model, inputs):
    loss = model(**inputs).loss + 0.01 * sum(p.square().sum() for p in model.parameters())
    loss += model.lm_head.weight.abs().mean()
    loss = loss + model.lm_head.weight[torch.tensor([1, 30])].square().sum()
    return loss - model.model.norm.weight.norm()


@pytest.mark.parametrize("kind", ["own_loss", "own_head", "with_penalties"])
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(2)
def test_a_loss_of_ones_own(kind, tied):
    loss_of = globals()[kind]
    results = []
    for model in twins(decoder(tie_word_embeddings=tied)):
        for seed in range(2):
            loss = loss_of(model, batch(seed=seed))
            loss.backward()
        results.append((loss, grads(model)))
    torch.testing.assert_close(results[1], results[0], **CLOSE)
    assert all(p.grad.placements == p.placements for p in model.parameters())


@on_ranks(2)
def test_the_logits_gradient_can_be_read_and_changed():
    results = []
    for model in twins(decoder()):
        output = model(**batch())
        (asked,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
        output.logits.register_hook(lambda grad: grad * torch.arange(37))
        output.logits.retain_grad()
        output.loss.backward()
        results.append((asked, output.logits.grad, grads(model)))
    torch.testing.assert_close(results[1], results[0], **CLOSE)


@on_ranks(2)
def test_an_unsharded_copy_can_follow_the_weights():
    whole, ours = twins(decoder())
    averages = []
    for model in (whole, ours):
        torch.manual_seed(0)
        averages.append([torch.randn(p.shape) for p in model.parameters()])
        for average, p in zip(averages[-1], model.parameters(), strict=True):
            average.mul_(0.9).add_(p.data, alpha=0.1).lerp_(p.data, 0.5)
    torch.testing.assert_close(*averages)


@pytest.mark.parametrize(
    "options, cure",
    [
        ({"init_lora_weights": "pissa"}, "before `parallelize`"),
        ({"init_lora_weights": "olora"}, "before `parallelize`"),
        ({"trainable_token_indices": [1, 2]}, "modules_to_save"),
    ],
)
@on_ranks(2)
def test_lora_that_reads_whole_weights_names_the_cure(options, cure):
    import peft

    with pytest.raises(ValueError, match=cure):
        peft.get_peft_model(twins(decoder())[1], peft.LoraConfig(r=2, **options))(**batch())


@on_ranks(2)
def test_whole_tensors_load_and_resizing_names_the_cure():
    whole, ours = twins(decoder())
    ours.load_state_dict(shaken(whole).state_dict())
    same_step(whole, ours, batch())
    assert ours.resize_token_embeddings(37) is ours.get_input_embeddings()
    with pytest.raises(ValueError, match="call `resize_token_embeddings` before `parallelize`"):
        ours.resize_token_embeddings(40)
    ours.load_state_dict(shaken(whole).state_dict(), assign=False)
    same_step(whole, ours, batch())


@pytest.mark.parametrize("kind", ["torch", "foreach", "transformers", "adamw"])
@on_ranks(2)
def test_adafactor_and_an_optimizers_whole_state(kind):
    from transformers.optimization import Adafactor

    def build(model):
        if kind == "transformers":
            return Adafactor(model.parameters(), 0.01, beta1=0.9, relative_step=False)
        if kind == "adamw":
            return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        return torch.optim.Adafactor(model.parameters(), foreach=kind == "foreach")

    models = twins(decoder())
    optimizers = [build(model) for model in models]
    for seed in range(4):
        if seed == 2:
            optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(**batch(seed=seed)).loss.backward()
            optimizer.step()
        torch.testing.assert_close(weights(models[1]), weights(models[0]), **CLOSE)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        models[1].lm_head.weight * torch.ones(37, 24)


@on_ranks(2)
def test_adapters_that_are_added_later():
    """peft takes a mesh named "tp" for one of transformers', whose adapters are shards."""
    models = twins(decoder(), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)))
    same_step(*models, batch())
    adapted = []
    for model in models:
        torch.manual_seed(1)
        adapted.append(with_lora(model, init_lora_weights=False))
    assert "matmul_reduce_scatter" in same_step(*adapted, batch())
    for model in adapted:
        torch.manual_seed(2)
        model.add_adapter("second", model.peft_config["default"])
        model.set_adapter("second")
    same_step(*adapted, batch())
    assert all(isinstance(parameter, DTensor) for parameter in adapted[1].parameters())
