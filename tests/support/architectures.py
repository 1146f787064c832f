"""`parallelize` on every causal language model of transformers, shrunk to a tiny size.

[RANKS=2] python -m architectures [MODEL_TYPE ...]
"""

import contextlib
import copy
import os
import re
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import tp_layers

from ranks import close_pool, run_ranks
from unsharded import full, grads

# By the whole name of a config's field. The first pattern that matches counts.
SIZES = {
    r"vocab_size(_per_layer_input)?|\w+_vocab_size": 96,
    r"hidden_size|n_embd|d_model|dim|emb(ed)?_dim|embedding_(size|dim)|word_embed_proj_dim": 32,
    r"(input|output)_embedding_size|lru_width|attention_hidden_size|mm_embed_dim": 32,
    r"hidden_size_per_layer_input|conv_kernel_size_hidden": 8,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|n_inner|d_ff|dff|d_inner": 48,
    r"(\w+_)?(num_key_value_heads|num_kv_heads|kv_n_heads)|linear_num_key_heads": 2,
    r"mamba_(n|num)_heads|num_ssm_heads": 8,
    r"(\w+_)?(attention_heads|num_heads|n_heads?)|linear_num_value_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 4,
    r"(\w+_)?head_dim|d_head|d_kv|head_size|kv_channels|dim_head|mamba_d_head|mamba_headdim": 8,
    r"\w*lora_rank": 16,
    r"mamba_d_ssm": 64,
    r"(mamba_)?(d_state|state_size)|ssm_state_size|(mamba_)?chunk_size|time_step_rank": 4,
    r"(mamba_)?n_?groups?|topk_group": 1,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(en|de)coder_layers|num_(en|de)coder_layers|depth": 2,
    r"num_kv_shared_layers|first_k_dense_replace|num_dense_layers": 1,
    r"image_size": 16,
    r"patch_size": 4,
    r"\w*(dropout|pdrop|layerdrop|jitter_noise|drop_path)(_prob|_rate|_p)?|\w*dropout_prob": 0.0,
}
LAYERS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
# Some configs have no default for these.
NEEDED = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"
# What those patterns leave inconsistent, or leave out of a model.
SETTINGS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_mamba": {"intermediate_size": 64},
    "mamba": {"intermediate_size": 64},
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16, "attn_layer_period": 2},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
    "xlnet": {"d_head": 8},
    "xmod": {"default_language": "en_XX"},
}
MOST_PARAMETERS = 20_000_000
CLOSE = {"rtol": 2e-3, "atol": 2e-4}  # of a tensor that is scaled to a largest value of 1


class Result(NamedTuple):
    verdict: str  # exact, refused, wrong, crashed or unshrinkable
    sharded: float = 0.0  # the share of the parameters outside its embeddings
    detail: str = ""


def model_types():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def shrunk(config, **settings):
    """A config of the same class, with four layers that are as unlike as the original's."""
    import transformers

    fields = {k: v for k, v in vars(config).items() if not k.startswith("_")}
    layers = next((fields[name] for name in LAYERS if type(fields.get(name)) is int), None)
    small = {}
    for name, value in fields.items():
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        is_positive = type(value) in (int, float) and value > 0
        if isinstance(value, transformers.PreTrainedConfig):
            small[name] = shrunk(value)
        elif name in LAYERS and value:
            small[name] = 4
        elif isinstance(value, list | tuple) and layers and len(value) == layers:
            small[name] = [size] * 4 if size is not None else _four_of(value)
        elif size is not None and (is_positive or name in NEEDED):
            small[name] = size
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value > 95:
            small[name] = 95 - len(small) % 20
    if fields.get("num_key_value_heads", 0) == fields.get("num_attention_heads"):
        small["num_key_value_heads"] = 4
    if fields.get("head_dim") == fields.get("qk_rope_head_dim", 0) != 0:  # latent attention
        small["head_dim"] = small["qk_rope_head_dim"]
    if "is_decoder" in fields and not fields.get("is_encoder_decoder"):
        small["is_decoder"] = True
    return type(config)(**small | settings)


def _four_of(kinds):
    distinct = [kind for at, kind in enumerate(kinds) if kind not in kinds[:at]]
    return (distinct * 4)[:4]


def tiny(model_type, kind="AutoModelForCausalLM", **settings):
    import transformers

    settings = SETTINGS.get(model_type, {}) | settings
    config = shrunk(transformers.AutoConfig.for_model(model_type), **settings)
    build = getattr(transformers, kind).from_config
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = build(config).float()
    with torch.no_grad():
        for parameter in model.parameters():  # zero biases and unit norms would hide mistakes
            parameter.copy_(parameter.nan_to_num().clamp(-2, 2) + 0.1 * torch.randn_like(parameter))
    return model.train()


def text(size, length):
    ids = torch.randint(3, 60, (size, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def step(model, inputs):
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return {"loss": output.loss, "logits": full(output.logits), **grads(model)}


def decode(model):
    """The logits of a prompt, and of the steps that use its cache."""
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    output = model.eval().generate(text(2, 5)["input_ids"], **options)
    return {"decoding": torch.stack(output.logits)}


def assert_same(got, wanted):
    """Gradients that are zero but for rounding, as a key's bias has, go by the others' size."""
    assert got.keys() == wanted.keys(), got.keys() ^ wanted.keys()
    sizes = {name: tensor.detach().abs().max().item() for name, tensor in wanted.items()}
    floor = 1e-3 * max(sizes.values())
    for name, tensor in wanted.items():
        scale = max(sizes[name], floor)
        torch.testing.assert_close(
            got[name] / scale, tensor / scale, **CLOSE, msg=lambda text, n=name: f"{n}: {text}"
        )


def sharded_share(model):
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    ends = [*tables, model.get_output_embeddings()]
    left_out = {id(p) for module in ends if module is not None for p in module.parameters()}
    counted = [p for p in model.parameters() if id(p) not in left_out]
    sharded = [p for p in counted if isinstance(p, DTensor) and p.placements[0].is_shard()]
    return sum(p.numel() for p in sharded) / sum(p.numel() for p in counted)


def judge(model_type):
    """On every rank. The first step is audited, and the second is not."""
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    batches = text(2, 9), text(3, 7)
    with warnings.catch_warnings(action="ignore"):
        try:
            whole = tiny(model_type)
            ours = copy.deepcopy(whole)
            wanted = [step(whole, batch) for batch in batches]
            assert all(tensor.isfinite().all() for tensor in wanted[0].values()), "it is not finite"
        except Exception as error:
            return Result("unshrinkable", detail=repr(error))
        with contextlib.suppress(Exception):
            wanted.append(decode(whole))
        try:
            tp_layers.parallelize(ours)
            got = [step(ours, batch) for batch in batches]
            got += [decode(ours)] if len(wanted) > len(batches) else []
        except ValueError as error:
            if not str(error).startswith("cannot shard"):
                raise
            return Result("refused", detail=str(error))
    try:
        for each, expected in zip(got, wanted, strict=True):
            assert_same(each, expected)
    except AssertionError as error:
        return Result("wrong", detail=str(error))
    return Result("exact", sharded_share(ours))


def result_of(model_type):
    ranks = int(os.environ.get("RANKS", 2))
    try:
        results = run_ranks(ranks, judge, timeout=200, model_type=model_type)
    except pytest.fail.Exception as failure:
        return Result("crashed", detail=str(failure))
    if not all(isinstance(result, tuple) for result in results):
        return Result("crashed", detail="a rank died")
    return Result(*max(results, key=lambda result: result[0] != "exact"))


def main(types):
    results = []
    for model_type in types or model_types():
        results.append(result := result_of(model_type))
        detail = result.detail if types else " ".join(result.detail.split())[-160:]
        share = f"{result.sharded:4.0%}" if result.verdict == "exact" else ""
        print(f"{model_type:32}{result.verdict:14}{share}{detail}", flush=True)
    close_pool()
    counts = Counter(result.verdict for result in results)
    shrinkable = len(results) - counts["unshrinkable"]
    mostly = sum(result.sharded >= 0.9 for result in results)
    print(f"{len(results)} types: {dict(counts)}")
    print(
        f"Of the {shrinkable} that shrink, {counts['exact']} are exact, {mostly} with 90% sharded"
    )
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    import architectures  # by its name, so that the ranks' results can be unpickled

    sys.exit(architectures.main(sys.argv[1:]))
