"""Hugging Face folders in, with `transformers` on tiny random models as the oracle."""

import json
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from tp_layers.kernels.runtime.group import group_of
from tp_layers.models.lm import config as model_config
from tp_layers.models.lm.huggingface_config import config_from, config_to
from tp_layers.models.lm.huggingface_weights import weights_to
from tp_layers.models.lm.weights import shards_of, without_padding
from tp_layers.recipes.checkpoint.saved_model import open_model
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.parallel import start_megatron

from pretrained import VOCABULARY, edit_json, edit_weights, their_model, write_model
from ranks import on_ranks, run_ranks

TOKENS = torch.randint(VOCABULARY, (2, 25), generator=torch.Generator().manual_seed(0))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {**STRETCHED, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MODELS = {
    "gpt2": {"model_type": "gpt2", "activation_function": "gelu_fast"},
    "biased llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 4},
    "llama3 by its old key": {"rope_scaling": {"type": "llama3", **LLAMA3}, "rope_theta": 50},
    "scaling beside parameters": {
        "rope_parameters": PLAIN_ROPE,
        "rope_scaling": {"rope_type": "llama3", **LLAMA3},
    },
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3, "rope_theta": 500.0}},
    "llama3 with other turns": {
        "rope_scaling": {"type": "llama3", **LLAMA3, "high_freq_factor": 8.0}
    },
    "yarn with other turns": {
        "rope_scaling": {"type": "yarn", **STRETCHED, "beta_fast": 2, "attention_factor": 1.5}
    },
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "longrope": {
        "rope_scaling": {
            "type": "longrope",
            **STRETCHED,
            "short_factor": [1.0] * 4,
            "long_factor": [1.0, 2.0, 3.0, 4.0],
        }
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2 with yarn": {
        "model_type": "qwen2",
        "sliding_window": 5,  # without effect, as use_sliding_window is off
        "rope_scaling": {"type": "yarn", **STRETCHED, "original_max_position_embeddings": 400},
        "rope_theta": 100,
    },
    "qwen2 with a window": {"model_type": "qwen2", **WINDOW, "max_window_layers": 1},
    "tied qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "one kv head": {"model_type": "qwen3", "num_key_value_heads": 1},
    "one biased kv head": {"model_type": "qwen2", "num_key_value_heads": 1},
}


def our_results(saved):
    """The loss, the gradients in Hugging Face's terms, and logits decoded through the cache."""
    from megatron.core.distributed import finalize_model_grads

    from tp_layers.models import patch_megatron
    from tp_layers.models.lm.build import build_model
    from tp_layers.models.lm.language_model import Runtime
    from tp_layers.recipes.recipe import Recipe
    from tp_layers.recipes.train.engine import Engine

    cpu, config = torch.device("cpu"), saved.config
    start_megatron(cpu, dist.get_world_size())
    patch_megatron()
    engine = Engine(build_model(config, Runtime(), cpu, saved.weights()), Recipe())
    loss = engine.ddp(TOKENS[:, :-1], TOKENS[:, 1:]).mean()
    loss.backward()
    finalize_model_grads([engine.ddp])
    group, grads = group_of(None), {}
    for name, parameter, sharding, *_ in shards_of(engine.model):
        whole = sharding.gather(parameter.main_grad, group)
        grads[name] = without_padding(config, name, whole)
        assert whole.count_nonzero() == grads[name].count_nonzero()  # the padding stays zero

    model = build_model(config, Runtime(sequence_parallel=False), cpu, saved.weights()).eval()
    cache, logits = None, []
    with torch.no_grad():
        for length in range(20, 25):
            row, cache = model.next_logits(TOKENS[0, :length], cache)
            logits.append(row.tolist())
    grads = weights_to(config, list(grads), grads.get)
    return loss.item(), {key: grad.numpy() for key, grad in grads}, logits


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mixtral", "num_local_experts": 3, "sliding_window": 5},
        {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 16}
        | {"num_experts_per_tok": 3, "norm_topk_prob": True},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_a_mixture_of_experts(tmp_path, settings):
    logits = their_model(write_model(tmp_path, **settings))(TOKENS[:, :-1]).logits
    wanted = functional.cross_entropy(logits.flatten(0, 1), TOKENS[:, 1:].flatten())
    saved = open_model(str(tmp_path))
    loss, _, decoded = run_ranks(2, our_results, saved=saved)[0]
    assert loss == pytest.approx(wanted.item(), abs=1e-5)
    torch.testing.assert_close(torch.tensor(decoded), logits[0, 19:], rtol=1e-4, atol=1e-4)
    assert config_from(config_to(saved.config)) == saved.config


def check_against_transformers(folder, ranks=2):
    model = their_model(folder)
    logits = model(TOKENS[:, :-1]).logits
    wanted = functional.cross_entropy(logits.flatten(0, 1), TOKENS[:, 1:].flatten())
    wanted.backward()
    saved = open_model(str(folder))
    loss, grads, decoded = run_ranks(ranks, our_results, saved=saved)[0]
    assert loss == pytest.approx(wanted.item(), abs=1e-5)
    torch.testing.assert_close(
        ({key: torch.from_numpy(grad) for key, grad in grads.items()}, torch.tensor(decoded)),
        ({key: p.grad for key, p in model.named_parameters()}, logits[0, 19:]),
        rtol=1e-4,
        atol=1e-4,
    )
    return saved, logits


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(made, tmp_path):
    return shutil.copytree(made, tmp_path / "llama")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_what_transformers_does_and_its_config_goes_back(tmp_path, name):
    saved, logits = check_against_transformers(write_model(tmp_path, **MODELS[name]))
    exported = config_to(saved.config, saved.origin.model_type)
    assert exported["model_type"] == MODELS[name].get("model_type", "llama")
    (tmp_path / "config.json").write_text(json.dumps(exported))
    torch.testing.assert_close(their_model(tmp_path)(TOKENS[:, :-1]).logits, logits)


def test_two_kv_heads_on_four_ranks(made):
    check_against_transformers(made, ranks=4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_heads_that_do_not_divide(tmp_path, family):
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    check_against_transformers(write_model(tmp_path, family, **heads))


@on_ranks(2)
def test_a_pipeline_stage_counts_its_layers_from_the_models_first():
    from tp_layers.models.lm.build import build_model
    from tp_layers.models.lm.language_model import Runtime

    start_megatron(cpu := torch.device("cpu"), tp=1, pp=2)
    config = model_config.ModelConfig("llama", 4, 8, 2, vocab_size=8, window=3, full_layers=1)
    layers = build_model(config, Runtime(), cpu, 0).decoder.layers
    windows = [layer.self_attention.core_attention.window for layer in layers]
    assert windows == [[0, 3], [3, 3]][dist.get_rank()]


def test_a_model_that_transformers_lacks_is_not_exported_as_another():
    with pytest.raises(ValueError, match="no model of transformers"):
        config_to(model_config.ModelConfig("llama", bias=True, qk_norm=True))


def test_query_groups_are_padded_only_where_megatron_cannot_divide_them(monkeypatch):
    config = model_config.ModelConfig("llama", width=96, heads=12, kv_heads=3)
    assert [config.padded_groups(tp) for tp in (1, 2, 3, 4, 6, 9)] == [3, 4, 3, 4, 3, 9]
    monkeypatch.setattr(model_config, "version", lambda name: "0.15.3")
    assert config.padded_groups(6) == 6


@pytest.mark.parametrize(
    "change, tied",
    [
        (lambda tensors: None, False),
        (lambda tensors: tensors.pop(EMBEDDING), True),
        (lambda tensors: tensors[HEAD].copy_(tensors[EMBEDDING]), True),
    ],
    ids=["another head", "the head alone", "both alike"],
)
def test_a_model_said_to_be_tied(llama, capsys, change, tied):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    edit_weights(llama, change)
    assert check_against_transformers(llama)[0].config.tied == tied
    assert ("keeping both" in capsys.readouterr().err) != tied


def elements_copied(saved):
    """By the ops that read Hugging Face's files while this rank loads, and its own share."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from tp_layers.models.lm.build import build_model
    from tp_layers.models.lm.language_model import Runtime
    from tp_layers.models.lm.weights import load_weights

    start_megatron(torch.device("cpu"), dist.get_world_size())
    model, source = build_model(saved.config, Runtime(), torch.device("cpu"), None), saved.weights()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if saved.name in line]
    mapped, counts = [range(int(a, 16), int(b, 16)) for a, b in spans], []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            for x in tree_leaves(args) if not op.is_view else []:
                if isinstance(x, torch.Tensor) and any(x.data_ptr() in span for span in mapped):
                    counts.append(x.numel())
            return op(*args, **kwargs or {})

    with Counting():
        load_weights(model, source)
    return sum(counts), sum(p.count_nonzero().item() for p in model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")
def test_a_rank_reads_only_its_slices(made):
    for read, held in run_ranks(2, elements_copied, saved=open_model(str(made))):
        assert read == held


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"model_type": "t5"}, "model_type = 't5' is not supported"),
        ({"model_type": ["llama"]}, "model_type = .* is not supported"),
        ({"rope_scaling": {"type": "spiral", "factor": 2.0}}, "'spiral' is not supported"),
        ({"rope_scaling": {"type": "yarn", **STRETCHED, "beta_fast": "x"}}, "transformers refuses"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor must be a positive float"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"factor": 2.0}}, "no rope_type that would use it"),
        ({"rope_scaling": "linear"}, "transformers refuses it"),
        ({"rope_theta": float("nan")}, "rope_theta must be a positive float"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 9}},
            "transformers would use 10000",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True}, "only together"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias = True"),
        ({"is_causal": False}, "is_causal = False"),
        ({"sliding_window": 8}, "a llama has no sliding_window"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window must be a positive"),
        (
            {
                "model_type": "qwen3",
                **WINDOW,
                "layer_types": ["sliding_attention", "full_attention"],
            },
            "layer_types must be",
        ),
        ({"quantization_config": {"bits": 4}}, "quantization_config is not supported"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "code of the model's own"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_attention_heads": 0}, "transformers refuses it"),
        ({"intermediate_size": 0}, "intermediate_size must be a positive int"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**10}, "is more than"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"vocab_size": 260}, r"embed_tokens.weight has shape \[259, 32\], but .* \[260, 32\]"),
        ({"vocab_size": 258}, r"embed_tokens.weight has shape \[259, 32\]"),
        ({"num_key_value_heads": 4}, r"k_proj.weight has shape \[16, 32\]"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(llama, settings, message):
    edit_json(llama / "config.json", **settings)
    with pytest.raises(UserError, match=message):
        open_model(str(llama))


def test_defaults_are_those_of_transformers():
    assert config_from({"model_type": "mistral"}).window == 4096
    assert config_from({"model_type": "qwen3", "hidden_size": 1024}).channels == 128


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"a": ' * 100_000, "nested"),
        ("config.json", '{"model_type": "llama", "a": ' + "[" * 600 + "]" * 600 + "}", "nested"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id must be"),
        ("generation_config.json", '{"eos_token_id": [[1]]}', "eos_token_id must be"),
        ("generation_config.json", '{"top_k": 0.5}', "top_k must be of type int"),
        ("adapter_config.json", "{}", "merge it"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", "", "is damaged"),
        ("model.safetensors.index.json", '{"weight_map": []}', "Expected `object`.*weight_map"),
        (
            "model.safetensors.index.json",
            '{"weight_map": {"a": 1}}',
            "Expected `str`.*weight_map",
        ),
        ("model.safetensors.index.json", '{"weight_map": {"a": "b"}}', "the shard b is missing"),
        ("pytorch_model.bin", "", "no safetensors weights"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_cannot_be_used_is_refused(llama, file, text, message):
    if "model" in file:
        (llama / "model.safetensors").unlink()
    (llama / file).write_text(text)
    with pytest.raises(UserError, match=message):
        open_model(str(llama))


def test_quantized_weights_are_refused_and_unused_ones_named(llama, capsys):
    edit_json(llama / "config.json", num_hidden_layers=1)
    open_model(str(llama))
    assert "no place for 9 tensors, such as model.layers.1." in capsys.readouterr().err
    edit_weights(llama, lambda tensors: tensors.update({HEAD: tensors[HEAD].to(torch.int8)}))
    with pytest.raises(UserError, match="quantized"):
        open_model(str(llama))
