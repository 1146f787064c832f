"""transformers' and trl's stock trainers on a parallelized model, against one process."""

import os
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tp_layers import parallelize

from pretrained import edit_json, their_model, write_model, write_tokenizer
from ranks import on_ranks, run_ranks, slow
from unsharded import decoder, with_lora

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
TEXTS = [" ".join(WORDS[at % 7 : at % 7 + 1 + at % 4]) for at in range(16)]
CLOSE = {"rtol": 1e-3, "atol": 2e-5}
TIMES = "runtime", "per_second", "preparation_time", "train_loss"


def start():
    """As torchrun would. accelerate's state outlives a test."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if dist.get_world_size() > 1:
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def sharded(model, fsdp):
    if dist.get_world_size() < 4:
        return parallelize(model) if dist.get_world_size() > 1 else model
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize(model, mesh["tp"])
    for part in (*model.model.layers, model) if fsdp else ():
        fully_shard(part, mesh=mesh["dp"])
    return model


def accuracy(prediction):
    chosen = prediction.predictions.argmax(-1)
    return {"accuracy": (chosen == prediction.label_ids).mean(), "rows": len(chosen)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def build(kind, folder, out):
    import datasets
    import peft
    import transformers
    import trl

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = their_model(folder)
    if kind == "dpo with lora":
        torch.manual_seed(0)
        model = with_lora(model)
    model = sharded(model, fsdp=kind == "trainer with fsdp")
    batch = 2 if dist.get_world_size() == 4 else 4
    settings = {"output_dir": out, "max_steps": 4, "gradient_accumulation_steps": 2}
    settings |= {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}
    settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "logging_steps": 1, "save_steps": 3}
    settings |= {"disable_tqdm": True, "report_to": "none", "bf16": False}
    if kind.startswith("trainer"):
        rows = [{"input_ids": tokenizer(text).input_ids} for text in TEXTS]
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        collate.pad_to_multiple_of = 32
        args = transformers.TrainingArguments(**settings, gradient_checkpointing=True)
        sets = [rows, rows[:8]]
        if "stream" in kind:  # stock misweighs the last batch's loss if replicas share it
            sets = [Stream(rows + rows[:14]), Stream(rows[: 7 if "odd" in kind else 8])]
        return transformers.Trainer(model, args, collate, *sets, compute_metrics=accuracy)
    settings |= {"use_cpu": True, "max_length": 32}
    if kind.startswith("sft"):
        rows = datasets.Dataset.from_dict({"text": TEXTS * 2})
        lora = peft.LoraConfig(r=3, target_modules="all-linear") if "lora" in kind else None
        args = trl.SFTConfig(**settings, packing="packing" in kind)
        # trl averages the replicas' mean losses, which is the whole batch's for equal lengths.
        held_out = datasets.Dataset.from_dict({"text": [f"{text:.<30}" for text in TEXTS]})
        return trl.SFTTrainer(model, args, None, rows, held_out, tokenizer, peft_config=lora)
    columns = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": sorted(TEXTS)}
    rows = datasets.Dataset.from_dict(columns)
    return trl.DPOTrainer(model, None, trl.DPOConfig(**settings), None, rows, rows, tokenizer)


def train(kind, folder, out, checkpoint=None):
    start()
    trainer = build(kind, folder, out)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.evaluate()
    trainer.save_model(out / "final")
    # trl pads to each batch's longest, so a replica's half has other sizes.
    varying = TIMES if kind.startswith("trainer") else (*TIMES, "total_flos")
    return [
        {key: float(value) for key, value in line.items() if not key.endswith(varying)}
        for line in trainer.state.log_history
    ]


def saved_weights(out):
    (file,) = (out / "final").glob("*.safetensors")
    return load_file(file)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
    write_tokenizer(folder)
    edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])  # for DPO's reference
    return folder


@pytest.mark.parametrize(
    "kind, ranks",
    [
        ("trainer on an odd stream", 2),
        ("trainer on a stream", 4),
        slow("trainer with fsdp", 4),
        ("sft with packing", 2),
        ("sft with lora", 2),
        slow("sft with lora", 4),
        ("dpo", 2),
        slow("dpo with lora", 4),
    ],
)
def test_a_trainer_equals_one_process_and_resumes(kind, ranks, folder, tmp_path):
    given = {"kind": kind, "folder": folder}
    (wanted,) = run_ranks(1, train, **given, out=tmp_path / "one")
    got = run_ranks(ranks, train, **given, out=tmp_path / "ours")[0]
    assert {"loss", "grad_norm"} <= wanted[0].keys() and "eval_loss" in wanted[-1]
    torch.testing.assert_close(got, wanted, **CLOSE)
    weights = saved_weights(tmp_path / "one")
    torch.testing.assert_close(saved_weights(tmp_path / "ours"), weights, **CLOSE)

    # Each resumes from the other's checkpoint.
    for size, source in ((ranks, "one"), (1, "ours")):
        checkpoint = shutil.copytree(tmp_path / source / "checkpoint-3", tmp_path / f"{size}")
        out = tmp_path / f"resumed-{size}"
        run_ranks(size, train, **given, out=out, checkpoint=str(checkpoint))
        torch.testing.assert_close(saved_weights(out), weights, **CLOSE)


@on_ranks(2)
def test_accelerates_own_loop_and_a_second_sharding_are_refused(tmp_path):
    import accelerate
    import transformers

    start()
    model = parallelize(decoder())
    with pytest.raises(ValueError, match=r"out of `accelerator\.prepare`"):
        accelerate.Accelerator(cpu=True).prepare(model)
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    args.parallelism_config = accelerate.ParallelismConfig(tp_size=2)
    with pytest.raises(ValueError, match="would shard a model that is sharded already"):
        transformers.Trainer(model, args)


@on_ranks(2)
def test_a_trainer_that_samples_on_every_rank_is_refused(folder, tmp_path):
    import datasets
    import trl

    start()
    args = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    rows = datasets.Dataset.from_dict({"prompt": TEXTS})
    with pytest.raises(ValueError, match="GRPOTrainer takes every rank for a replica"):
        trl.GRPOTrainer(parallelize(their_model(folder)), lambda **_: [0], args, rows)
