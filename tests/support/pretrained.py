"""Tiny random Hugging Face models, and what `transformers` computes with them."""

import json

import torch
from safetensors.torch import load_file, save_file

from tp_layers.recipes.data.tokenizer import load_tokenizer

_LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
}
_GPT2 = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 64}
VOCABULARY = 259  # bytes and three more, which no number of ranks divides


def write_model(folder, model_type="llama", dtype=torch.float32, **settings):
    """Every weight is large and random, so that each one and each setting shows in the loss."""
    import transformers

    written = {"model_type": model_type, **(_GPT2 if model_type == "gpt2" else _LLAMA)}
    written |= {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 257, **settings}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(written)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        parameter.data.normal_(is_scale, 0.3, generator=generator)
    model.to(dtype).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(written))  # in the caller's spelling
    return folder


def write_tokenizer(folder):
    """Bytes, then <s>, </s>, and the <end> that its chat template closes a turn with."""
    import transformers

    load_tokenizer("bytes").save(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<s>", "</s>", "<end>"], special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<end>"})
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    """`change` alters the dict of tensors in place."""
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def their_model(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
