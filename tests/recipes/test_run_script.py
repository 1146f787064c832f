"""`tp-layers run` on a script of megatron-core: resuming, comparing, and its warnings."""

import re

import pytest

import commands
from megatron_models import needs_checkpoints, on_cpu_only

pytestmark = on_cpu_only

SCRIPT = """
import argparse, os, torch, torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
import megatron_models as models, tp_layers

DEVICE = torch.cuda.current_device()  # this line runs in the checkpoint writer's child too

def state(model, optimizer, loading):
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"dp_cp_group": replicas, "distrib_optim_sharding_type": "fully_reshardable"}
    weights = model.sharded_state_dict(metadata=metadata)
    moments = optimizer.sharded_state_dict(weights, is_loading=loading, metadata=metadata)
    return {"model": weights, "optimizer": moments}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--save", "--load"):
        parser.add_argument(flag)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    dist.init_process_group("nccl")
    models.start()
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    model = models.build(dtype=dtype, use_cpu_initialization=True)
    optimizer, step = models.prepare_training(model, distributed_optimizer=True)
    if args.load:
        loaded = dist_checkpointing.load(state(model, optimizer, True), args.load)
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
    for number in range(2 if args.load else 0, args.steps):
        if args.save and number == 2:
            os.makedirs(args.save, exist_ok=True)
            dist_checkpointing.save(state(model, optimizer, False), args.save)
        calls = sum(tp_layers.stats().values())
        loss, _ = step(torch.Generator().manual_seed(number))
        fused = sum(tp_layers.stats().values()) > calls + 10
        if dist.get_rank() == 0:
            print(f"loss {loss} {'fused' if fused else 'stock'}", flush=True)
    dist.barrier()
"""


@pytest.fixture
def script(tmp_path):
    (script := tmp_path / "pretrain.py").write_text(SCRIPT)
    return script


def run(*line, **options):
    # As Python does for a command, and `run` then replaces with the script's folder.
    return commands.run(*line, prepare="import sys; sys.path.insert(0, '')", **options)


def losses(result):
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.ok())]


@pytest.mark.stress
@needs_checkpoints
def test_saving_and_resuming_with_the_distributed_optimizer(script, tmp_path):
    wanted = losses(run("run", script, "--use-coc --bf16 --save", tmp_path / "ck", ranks=2))[2:]
    resume = "run", script, "--bf16 --load", tmp_path / "ck"
    assert len(wanted) == 3 and losses(run(*resume, "--use-coc", ranks=2)) == wanted
    for flag, ranks in (("", 2), ("--use-coc", 1)):
        assert losses(run(*resume, flag, ranks=ranks)) == pytest.approx(wanted, rel=1e-3)


def test_compare_alternates_then_trains_on_fused(script):
    stock, compared = (run("run", script, "--steps 8", f, ranks=2) for f in ("", "--coc-compare 2"))
    assert losses(compared) == pytest.approx(losses(stock), rel=1e-5)
    assert re.findall(r"stock|fused", compared.out) == ["fused", "stock"] * 3 + ["fused"] * 2
    figures = r": [\d,.]+ ms a step \(.*\), peak resident memory .*\n"
    summary = rf"median of 2 steps.*\n  stock{figures}  fused{figures}  backends: shm \(\d+ calls\)"
    assert len(re.findall(summary, compared.err)) == compared.err.count("9 layers fused") == 1


@pytest.mark.parametrize(
    "flags, warning",
    [
        ("--coc-backend pipeline", "--coc-backend is ignored: every layer is stock's"),
        ("--use-coc", "nothing was fused"),
    ],
)
def test_a_flag_that_did_nothing_is_named(script, flags, warning):
    script.write_text("import megatron.core")
    result = run("run", script, flags)
    assert result.status == 0 and result.err.count(warning) == 1


def test_bert_scripts_get_the_local_spec_without_transformer_engine(script):
    script.write_text("""
from megatron.core.models.bert import bert_layer_specs as specs
print(specs.bert_layer_with_transformer_engine_spec is specs.bert_layer_local_spec)
""")
    assert run("run", script).ok() == "True\n"
