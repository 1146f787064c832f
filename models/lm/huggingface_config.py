"""Hugging Face's config.json, in and out.

`transformers` parses it, so that its defaults and older spellings mean here what they mean there.
Each setting that its models read is then either applied or refused with a ValueError.
"""

import copy
import json
from typing import Any

from tp_layers.models.lm import rotary
from tp_layers.models.lm.config import ModelConfig

_ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# Our field -> Hugging Face's
_FIELDS = {
    "gpt": {
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "ffn_width": "n_inner",
        "positions": "n_positions",
        "vocab_size": "vocab_size",
        "norm_eps": "layer_norm_epsilon",
    },
    "llama": {
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "ffn_width": "intermediate_size",
        "positions": "max_position_embeddings",
        "vocab_size": "vocab_size",
        "norm_eps": "rms_norm_eps",
    },
}
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "exact"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
_MOST_EXPERTS = 10_000
_MOST_LAYERS = 10_000  # checked first, since transformers makes a list as long


def config_from(written: dict[str, Any]) -> ModelConfig:
    """`written` is what config.json holds."""
    theirs = _parse(written)
    kind = "gpt" if theirs["model_type"] == "gpt2" else "llama"
    fields: dict[str, Any] = {"kind": kind, "tied": theirs["tie_word_embeddings"]}
    for name, key in _FIELDS[kind].items():
        if theirs.get(key) is not None:
            fields[name] = _positive(theirs, key, float if name == "norm_eps" else int)
    if kind == "gpt":
        _require(theirs, "scale_attn_weights", True)
        _require(theirs, "scale_attn_by_inverse_layer_idx", False)
        fields |= {"bias": True, "gelu": _GELUS[_require(theirs, "activation_function", *_GELUS)]}
    else:
        _require(theirs, "hidden_act", "silu", "swish")
        fields |= _family_fields(theirs) | _window_fields(theirs) | _rope_fields(theirs, written)
    config = ModelConfig(**fields)
    if config.rope_scaling and (problem := rotary.why_invalid(config)):
        raise ValueError(problem)
    return config


def config_to(config: ModelConfig, preferred_type: str = "") -> dict[str, Any]:
    """In the older spelling, which every release of transformers reads."""
    fitting = _types_that_fit(config)
    if not fitting:
        raise ValueError("no model of transformers has this mix of biases, qk_norm and window")
    model_type = preferred_type if preferred_type in fitting else fitting[0]
    ours = vars(config) | {
        "ffn_width": config.ffn,
        "kv_heads": config.query_groups,
        "head_size": config.channels,
    }
    theirs = {
        "model_type": model_type,
        "architectures": [_ARCHITECTURES[model_type]],
        **{key: ours[name] for name, key in _FIELDS[config.kind].items()},
        "tie_word_embeddings": config.tied,
    }
    if model_type == "gpt2":
        theirs["activation_function"] = "gelu" if config.gelu == "exact" else "gelu_new"
        return theirs | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.dropout)
    theirs |= {"hidden_act": "silu", "rope_theta": config.rope_base}
    theirs["rope_scaling"] = rotary.scaling_of(config)
    if model_type == "llama":
        return theirs | dict.fromkeys(("attention_bias", "mlp_bias"), config.bias)
    theirs["sliding_window"] = config.window or None
    if config.experts:
        theirs["num_experts_per_tok"] = config.experts_per_token
    if model_type == "mixtral":
        return theirs | {"num_local_experts": config.experts}
    if model_type == "qwen3_moe":
        theirs |= {"num_experts": config.experts, "moe_intermediate_size": config.ffn}
        return theirs | {"norm_topk_prob": True, "use_sliding_window": bool(config.window)}
    if model_type == "mistral":
        return theirs
    full_layers = config.full_layers if config.window else config.layers
    return theirs | {"use_sliding_window": bool(config.window), "max_window_layers": full_layers}


def _parse(written: dict[str, Any]) -> dict[str, Any]:
    model_type = _require({"model_type": None} | written, "model_type", *_ARCHITECTURES)
    for key in ("quantization_config", "per_layer_config", "transformers_weights"):
        if written.get(key):
            raise ValueError(f"{key} is not supported")
    if "AutoModelForCausalLM" in str(written.get("auto_map")):
        raise ValueError(
            f"auto_map names code of the model's own; remove it if this is a plain {model_type}"
        )
    if type(layers := written.get("num_hidden_layers")) is int and layers > _MOST_LAYERS:
        raise ValueError(f"num_hidden_layers = {layers} is more than {_MOST_LAYERS}")
    from transformers import CONFIG_MAPPING

    try:
        theirs = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(written)).to_dict()
    except Exception as error:  # a wrong type can raise anything
        raise ValueError(f"transformers refuses it: {' '.join(str(error).split())}") from None
    _require(theirs, "is_causal", True, None)
    return theirs


def _family_fields(theirs: dict[str, Any]) -> dict[str, Any]:
    match theirs["model_type"]:
        case "llama":
            if theirs["attention_bias"] != theirs["mlp_bias"]:
                raise ValueError("attention_bias and mlp_bias are supported only together")
            return {"bias": theirs["mlp_bias"]}
        case "qwen2":
            return {"qkv_bias": True}
        case "qwen3":
            _require(theirs, "attention_bias", False)
            return {"qk_norm": True}
        case "mixtral":
            _require(theirs, "router_jitter_noise", 0.0)
            return _expert_fields(theirs)
        case "qwen3_moe":
            _require(theirs, "attention_bias", False)
            _require(theirs, "norm_topk_prob", True)
            _require(theirs, "decoder_sparse_step", 1)
            _require(theirs, "mlp_only_layers", [], None)
            width = _positive(theirs, "moe_intermediate_size", int)
            return _expert_fields(theirs) | {"qk_norm": True, "ffn_width": width}
    return {}


def _expert_fields(theirs: dict[str, Any]) -> dict[str, Any]:
    key = "num_experts" if "num_experts" in theirs else "num_local_experts"
    if (experts := _positive(theirs, key, int)) > _MOST_EXPERTS:
        raise ValueError(f"{key} = {experts} is more than {_MOST_EXPERTS}")
    return {"experts": experts, "experts_per_token": _positive(theirs, "num_experts_per_tok", int)}


def _window_fields(theirs: dict[str, Any]) -> dict[str, Any]:
    has_window = theirs.get("sliding_window") is not None
    if theirs["model_type"] == "llama":
        # transformers would train it without the window, and then generate with it.
        longest = theirs["max_position_embeddings"]
        if has_window and _positive(theirs, "sliding_window", int) < longest:
            raise ValueError(
                "a llama has no sliding_window: remove it, or call the model a mistral"
            )
        return {}
    layers, full, sliding = theirs["num_hidden_layers"], "full_attention", "sliding_attention"
    types = theirs.get("layer_types") or [sliding if has_window else full] * layers
    count = types.count(full)
    if theirs["model_type"] in ("mistral", "mixtral", "qwen3_moe") and has_window and count:
        raise ValueError(
            f"layer_types must give all of a {theirs['model_type']}'s layers its sliding_window"
        )
    if types != [full] * count + [sliding] * (layers - count):
        raise ValueError(f"layer_types must be all the {full} layers, then the {sliding} ones")
    if count == layers:
        return {}
    return {"window": _positive(theirs, "sliding_window", int), "full_layers": count}


def _rope_fields(theirs: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    rope = theirs["rope_parameters"]
    rope_type = _require({"rope_type": None} | rope, "rope_type", *_ROPE_TYPES)
    _require(rope, "partial_rotary_factor", 1)
    if rope_type == "default" and rope.get("factor") not in (None, 1):
        raise ValueError("the rotary settings have a factor, but no rope_type that would use it")
    base = _positive(rope, "rope_theta", float)
    replaced = written.get("rope_parameters")
    if isinstance(replaced, dict) and (meant := replaced.get("rope_theta", base)) != base:
        raise ValueError(
            f"rope_parameters has rope_theta = {meant!r}, but rope_scaling takes its place, so "
            f"transformers would use {base:g}; merge the two into rope_parameters"
        )
    fields: dict[str, Any] = {"rope_base": base}
    if rope_type == "default":
        return fields
    if rope_type in ("llama3", "yarn", "longrope"):
        fields["rope_positions"] = _positive(rope, "original_max_position_embeddings", int)
        if rope_type != "llama3" and rope.get("factor") is None:
            rope = rope | {"factor": theirs["max_position_embeddings"] / fields["rope_positions"]}
    fields |= {"rope_type": rope_type, "rope_scaling": _positive(rope, "factor", float)}
    said = {"type": rope_type, "rope_theta": base, "partial_rotary_factor": 1}
    said |= rotary.scaling_of(ModelConfig(**fields)) or {}
    if options := {key: value for key, value in rope.items() if value != said.get(key)}:
        fields["rope_options"] = json.dumps(options)
    return fields


def _types_that_fit(config: ModelConfig) -> list[str]:
    if config.kind == "gpt":
        return ["gpt2"]
    biases = "all" if config.bias else "qkv" if config.qkv_bias else "none"
    whole_heads = config.width % config.heads == 0  # which LlamaConfig insists on
    fits = {
        "llama": biases != "qkv" and not config.qk_norm and not config.window and whole_heads,
        "mistral": biases == "none" and not config.qk_norm and config.window_of(0) == config.window,
        "qwen2": biases == "qkv" and not config.qk_norm,
        "qwen3": biases == "none" and config.qk_norm,
    }
    if config.experts:
        is_plain = biases == "none" and config.window_of(0) == config.window
        fits = {
            "mixtral": is_plain and not config.qk_norm,
            "qwen3_moe": is_plain and config.qk_norm,
        }
    return [model_type for model_type, fit in fits.items() if fit]


def _require(settings: dict[str, Any], key: str, *allowed: Any) -> Any:
    """The first allowed value is the default."""
    if (value := settings.get(key, allowed[0])) not in allowed:
        only = ", ".join(map(repr, allowed))
        raise ValueError(f"{key} = {value!r:.80} is not supported, only {only}")
    return value


def _positive(settings: dict[str, Any], key: str, kind: type) -> Any:
    value: Any = settings.get(key)
    if type(value) not in (int, kind) or not 0 < value < 2**63:
        raise ValueError(f"{key} must be a positive {kind.__name__}, got {value!r:.80}")
    return kind(value)
