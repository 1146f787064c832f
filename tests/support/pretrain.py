"""Running a Megatron script under torchrun, as a user does."""

import re
import subprocess
import sys

from commands import free_port, words

GPT_FLAGS = """
--tensor-model-parallel-size 2 --sequence-parallel
--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32
--micro-batch-size 2 --global-batch-size 4 --train-iters 5 --lr 1e-3 --log-interval 1
--eval-iters 1 --eval-interval 100 --mock-data --tokenizer-type NullTokenizer --vocab-size 255
--num-workers 0
"""


def launch(script, *arguments, command="tp_layers"):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    line = words(torchrun, "--master-port", free_port(), f"-m {command} run", script, *arguments)
    done = subprocess.run(line, capture_output=True, text=True, cwd=script.parent)
    assert done.returncode == 0, done.stderr[-8000:]
    return done.stdout + done.stderr


def logged_numbers(log):
    """The loss and the gradient norm of each iteration of `pretrain`."""
    return [float(x) for x in re.findall(r"(?:lm loss|grad norm): (\S+)", log)]
