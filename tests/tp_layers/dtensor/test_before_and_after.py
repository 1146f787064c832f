"""What a program does to a model before and after `parallelize`, against the unsharded model."""

import copy
import io
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from tp_layers import parallelize
from tp_layers.kernels import FallbackWarning

from ranks import on_ranks
from unsharded import CLOSE, batch, config_of, decoder, same_step, twins, weights, with_lora


def step(model, optimizer, parameters, seed):
    optimizer.zero_grad()
    model(**batch(seed=seed)).loss.backward()
    nn.utils.clip_grad_norm_(parameters, 0.5)
    optimizer.step()


@on_ranks(2)
def test_a_loaded_model_survives_train_eval_and_other_kernels(tmp_path):
    def doubled(self, hidden_states):
        return 2 * self.weight * nn.functional.rms_norm(hidden_states, self.weight.shape)

    whole = decoder()
    whole.save_pretrained(tmp_path)
    dist.barrier()
    ours = parallelize(type(whole).from_pretrained(tmp_path))
    for training in (True, False, True):
        same_step(whole.train(training), ours.train(training), batch())
    for model in (whole, ours):  # as transformers puts in a kernel from its hub
        norm = model.model.layers[0].input_layernorm
        norm.forward = types.MethodType(doubled, norm)
    ours.zero_grad()
    assert "matmul_reduce_scatter" in same_step(whole, copy.deepcopy(ours), batch())
    same_step(whole, parallelize(copy.deepcopy(whole)), batch())
    for module in (*whole.modules(), *ours.modules()):  # and takes it out
        vars(module).pop("forward", None)
    same_step(whole, ours, batch())


@pytest.mark.parametrize("steps_before", [0, 1])
@on_ranks(2)
def test_an_optimizer_and_a_list_of_parameters_from_before(steps_before):
    for kind in (torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor):
        models = [decoder(tie_word_embeddings=True) for _ in range(2)]
        for model in models:
            parameters = list(model.parameters())
            eps = (1e-3, 1e-3) if kind is torch.optim.Adafactor else 1e-3
            optimizer = kind(parameters, lr=0.01, eps=eps)
            model.lm_head.weight.register_hook(lambda grad: 3 * grad)
            model.lm_head.weight.no_decay = True
            for seed in range(3):
                if seed == steps_before and model is models[1]:
                    parallelize(model)
                step(model, optimizer, parameters, seed)
        torch.testing.assert_close(*map(weights, models), **CLOSE)
        assert model.lm_head.weight.no_decay and len(optimizer.state) == len(parameters)


def new_head(model):
    model.set_output_embeddings(nn.Linear(24, 37))


def new_table_tied_again(model):
    model.set_input_embeddings(nn.Embedding(37, 24))
    model.tie_weights()


def new_head_tied_by_hand(model):
    model.lm_head = nn.Linear(24, 37, bias=False)
    model.lm_head.weight = model.model.embed_tokens.weight


def new_head_of_two_layers(model):
    model.set_output_embeddings(nn.Sequential(nn.Linear(24, 5), nn.Linear(5, 37)))


def new_parameters(model):
    block = model.model.layers[1]
    block.self_attn.o_proj.weight = nn.Parameter(torch.randn(24, 24))
    block.input_layernorm.weight = nn.Parameter(torch.randn(24))


def new_parametrization(model):
    row = model.model.layers[0].mlp.down_proj
    nn.utils.parametrize.register_parametrization(row, "weight", nn.Softmax(1))


def new_ties(model):
    attention = model.model.layers[0].self_attn
    attention.o_proj.weight = attention.q_proj.weight


def new_parameter_of_a_block(model):
    activation = model.model.layers[0].mlp.act_fn
    activation.scale = nn.Parameter(torch.ones(()))
    activation.forward = types.MethodType(lambda self, x: self.scale * x, activation)


def new_modules_in_a_block(model):
    block = model.model.layers[1]
    block.input_layernorm = nn.LayerNorm(24)
    block.mlp.act_fn = nn.PReLU()
    block.self_attn.k_proj = nn.Linear(24, 12)


@on_ranks(2)
def test_modules_and_parameters_that_are_put_in_later():
    warnings.simplefilter("ignore", FallbackWarning)
    for change in (
        new_head,
        new_table_tied_again,
        new_head_tied_by_hand,
        new_head_of_two_layers,
        new_parameters,
        new_ties,
        new_parameter_of_a_block,
        new_parametrization,
        new_modules_in_a_block,
    ):
        whole, ours = twins(decoder(tie_word_embeddings=change is new_table_tied_again))
        same_step(whole, ours, batch())
        for model in (whole, ours):
            torch.manual_seed(dist.get_rank() if model is ours else 0)  # the first rank's count
            change(model)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=True)
            step(model, optimizer, list(model.parameters()), 1)
        torch.testing.assert_close(weights(ours), weights(whole), **CLOSE, msg=change.__name__)
        same_step(whole, ours, batch())
        assert all(isinstance(parameter, DTensor) for parameter in ours.parameters())
        assert change is new_head_of_two_layers or ours.lm_head.weight.placements == (Shard(0),)
    whole.lm_head, ours.lm_head = (model.lm_head for model in twins(decoder()))
    same_step(whole, ours, batch())
    with pytest.raises(ValueError, match="this sharded Embedding was given a whole weight"):
        torch.func.functional_call(ours, weights(whole), kwargs=batch())
    ours.lm_head.weight = nn.Parameter(torch.ones(40, 24))
    with pytest.raises(ValueError, match=r"lm_head.weight: it was assigned after `parallelize`"):
        ours(**batch())


@on_ranks(2)
def test_a_state_dict_loads_only_on_the_rank_that_saved_it():
    def saved(state, on_rank_0):
        with pytest.warns(UserWarning, match="saves only this rank's shards"):
            torch.save(state, file := io.BytesIO())
        content = [file.getvalue()]
        if on_rank_0:
            dist.broadcast_object_list(content)
        return torch.load(io.BytesIO(content[0]))

    whole, ours = twins(decoder(vocab_size=38))
    optimizer = torch.optim.AdamW(ours.parameters(), lr=0)
    step(ours, optimizer, [], 0)
    other = parallelize(decoder(vocab_size=38, initializer_range=1.0))
    message = "holds only the shard of rank 0, .* torch.distributed.checkpoint"
    for target, source in ((other, ours), (other.lm_head, ours.lm_head)):
        for assign in (False, True):
            with pytest.raises(ValueError, match=f"weight {message}"):
                target.load_state_dict(saved(source.state_dict(), True), assign=assign)
    with pytest.raises(TypeError, match="a sharded LlamaForCausalLM cannot be pickled"):
        torch.save(ours, io.BytesIO())
    other.load_state_dict(saved(ours.state_dict(), False))
    same_step(whole, other, batch())
    optimizer.load_state_dict(saved(optimizer.state_dict(), False))
    optimizer.step()
    optimizer.load_state_dict(saved(optimizer.state_dict(), True))
    with pytest.raises(ValueError, match=f"the optimizer's exp_avg {message}"):
        optimizer.step()


@on_ranks(2)
def test_lora_on_the_meta_device_starts_as_the_model_that_it_adapts(tmp_path):
    import torch.distributed.checkpoint as dcp
    from transformers import AutoModelForCausalLM

    whole = decoder()
    whole.save_pretrained(tmp_path)
    dist.barrier()
    with torch.device("meta"):
        ours = with_lora(AutoModelForCausalLM.from_config(config_of()))
    parallelize(ours).to_empty(device="cpu")
    ours.init_weights()
    named = ours.get_base_model().named_parameters()
    base = {name.replace(".base_layer", ""): p for name, p in named if "lora_" not in name}
    dcp.load(base, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
    torch.testing.assert_close(ours(**batch()).loss, whole(**batch()).loss, **CLOSE)
    first = ours.get_base_model().model.layers[0].self_attn.o_proj.lora_A.default.weight
    assert 0.9 < first.abs().max().item() * 24**0.5 <= 1  # peft's uniform draw
    assert not torch.equal(*first.full_tensor().chunk(2, 1))
