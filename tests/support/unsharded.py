"""Small transformers models, and comparing a sharded model with its unsharded twin."""

import copy
from collections import Counter

import torch
from torch.distributed.tensor import DTensor

import tp_layers

SIZES = {
    "vocab_size": 37,
    "hidden_size": 24,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "pad_token_id": 30,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# transformers computes its norms and its loss in fp32, whatever the model's dtype.
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def config_of(family="llama", **options):
    import transformers

    return transformers.AutoConfig.for_model(family, **SIZES | options)


def decoder(family="llama", **options):
    import transformers

    torch.manual_seed(0)
    return shaken(transformers.AutoModelForCausalLM.from_config(config_of(family, **options)))


@torch.no_grad()
def shaken(model):
    """Zero biases and unit norms would hide mistakes."""
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(**{"r": 3, "target_modules": "all-linear"} | options)
    return peft.get_peft_model(model, config)


def twins(whole, *arguments, **options):
    return whole, tp_layers.parallelize(copy.deepcopy(whole), *arguments, **options)


def batch(size=2, length=7, seed=0):
    ids = torch.randint(37, (size, length), generator=torch.Generator().manual_seed(seed))
    ids[0, 0] = SIZES["pad_token_id"]
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 7 == 3, -100)}


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights(model):
    return {name: full(parameter.detach()) for name, parameter in model.named_parameters()}


def grads(model):
    return {name: full(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def same_step(whole, ours, inputs):
    """The loss, the logits and every gradient agree. Returns the collectives that ran."""
    results, before = [], Counter(tp_layers.stats())
    for model in (whole, ours):
        model.zero_grad()
        output = model(**inputs)
        output.loss.backward()
        results.append((output.loss, full(output.logits), grads(model)))
    torch.testing.assert_close(results[1], results[0], **CLOSE)
    return calls_since(before)


def calls_since(before):
    calls = Counter()
    for (op, _), count in (Counter(tp_layers.stats()) - before).items():
        calls[op] += count
    return calls
