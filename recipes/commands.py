"""The arguments of each command. Their docstrings are the help text."""

from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from tp_layers.recipes.recipe import Recipe

Device = Literal["auto", "cpu", "cuda", "npu"]
Dtype = Literal["bf16", "fp16", "fp32", "fp64"]


@dataclass(frozen=True)
class Train(Recipe):
    """Train a GPT, Llama or LSTM: tp-layers train PRESET_OR_TOML [options]"""

    out: str = ""
    """The run's folder. Default: a new one under runs/."""
    resume: bool = False
    """Go on from the run's latest checkpoint, with its saved recipe."""


@dataclass(frozen=True)
class _UsesModel:
    model: Positional[str]
    """A run's folder, one of its checkpoints, or a Hugging Face model's name or folder:
    GPT-2, Llama, Mistral, Qwen2 or Qwen3."""
    tp: int = 0
    """Tensor-parallel ranks. Default: torchrun's, else 1."""
    tokenizer: str = ""
    """'bytes', or a Hugging Face tokenizer's name, folder or file. Default: the model's."""
    device: Device = "auto"
    """auto takes CUDA, else Ascend, else the CPU."""
    coc_compress: Literal["off", "int8"] = "off"
    """Round activations to 8 bits while they travel between ranks, for slow links."""


@dataclass(frozen=True)
class Generate(_UsesModel):
    """Print a prompt and its continuation, or with --chat an answer."""

    prompt: str = ""
    """The text to continue, or with --chat the user's message."""
    chat: bool = False
    """Put the prompt through the model's chat template, and print only the answer."""
    system: str = ""
    """The system message of --chat. Default: the template's own, if it has one."""
    tokens: int = 200
    """The most tokens to generate."""
    temperature: float | None = None
    """0 is greedy. Default: the model's, else 0.8."""
    top_k: int | None = None
    """Draw from only this many likeliest tokens; 0 keeps all. Default: the model's, else 0."""
    top_p: float | None = None
    """Draw from the fewest likeliest tokens whose chances add up to this.
    Default: the model's, else 1."""
    repetition_penalty: float | None = None
    """Above 1, tokens already in the text become less likely. Default: the model's, else 1."""
    seed: int = 0
    """The same seed gives the same text."""


@dataclass(frozen=True)
class Eval(_UsesModel):
    """Print loss, perplexity and bits per byte, as JSON."""

    data: str = ""
    """As for train. Default: the run's held-out text."""
    field: str = "text"
    """The field or column that holds a record's text or messages."""
    context: int = 0
    """Tokens in a sequence. Default: the run's, or up to 1024."""
    batch: int = 4
    """Sequences to score at once."""


@dataclass(frozen=True)
class Export:
    """Write a run as a Hugging Face model, or an LSTM as nn.LSTM's state dict."""

    model: Positional[str]
    """A run's folder, or one of its checkpoints."""
    out: str = ""
    """A new or empty folder. Default: export/ in the run's folder."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the weights. auto is that of the model the run started from, else fp32."""


@dataclass(frozen=True)
class Prepare:
    """Tokenize text, records or conversations into Megatron's .bin/.idx."""

    data: Positional[str]
    """A file, a folder of them, or a pipe."""
    out: str
    """The prefix of the two files."""
    tokenizer: str = "bytes"
    """'bytes', or a Hugging Face tokenizer's name, folder or file."""
    field: str = "text"
    """The field or column that holds a record's text or messages.
    '' reads every file as plain text."""


@dataclass(frozen=True)
class Bench:
    """Time the fused ops, layers and steps against their unfused forms."""

    suites: Positional[
        tuple[Literal["ops", "mlp", "lstm", "step", "link", "transformers", "moe"], ...]
    ] = (
        "ops",
        "mlp",
        "lstm",
        "step",
    )
    """What to time: the fused ops, an MLP, an LSTM, a training step, an exchange and a step over
    a slowed link, a transformers Llama, or a step with experts."""
    shapes: tuple[str, ...] = ()
    """For one suite. ops: MxKxN; mlp: TOKENSxWIDTHxFFN;
    lstm: STEPSxBATCHxWIDTH; the others: CONTEXTxBATCHxWIDTH."""
    dtypes: tuple[Dtype, ...] = ()
    """Default: bf16, or fp32 on a CPU without bf16 instructions."""
    model: Literal["gpt", "llama", "lstm"] = "gpt"
    """Of the step and link suites."""
    layers: int = 0
    """Default: 8 in the link suite, and 2 in the step, transformers and moe suites."""
    interface: str = ""
    """The network interface whose rate the link suite limits while it runs, as the moe suite
    then does. That needs root."""
    variants: tuple[str, ...] = ()
    """Time only these beside ours, such as gemm."""
    tp: int = 0
    """Ranks. Default: torchrun's, else 2."""
    backend: str = ""
    """Force a backend."""
    coc_parallel_num: int = 0
    """Chunks for each rank's rows. 0 means automatic."""
    coc_compress: Literal["off", "int8"] = "off"
    """Time ours with 8 bits on the wire. The variant `exact` is then ours without."""
    link_cases: tuple[Literal["exchange", "step", "transformers"], ...] = ("exchange", "step")
    """What the link suite times: an exchange, a Megatron step, or a transformers Llama's."""
    busy: tuple[float, ...] = ()
    """The link suite limits the link until an exact step's bytes take this many times its
    computation. Default: 1, unless there is --gbits."""
    gbits: tuple[float, ...] = ()
    """Fixed rates for the link suite, in Gbit/s. Default: 0.4, for the exchange alone."""
    timeline: bool = False
    """Also write one step of the link suite to OUT/timeline, for ui.perfetto.dev."""
    seconds: float = 1.5
    """Time to spend on a case, beyond three rounds."""
    device: Device = "auto"
    """auto takes CUDA, else Ascend, else the CPU."""
    out: str = "bench"
    """The folder for bench.json and bench.png."""


@dataclass(frozen=True)
class Verify:
    """Check every backend against plain PyTorch on this hardware."""

    tp: int = 0
    """Ranks. Default: torchrun's, else 2, or 1 with a single NPU. Ranks may share a GPU."""
    backend: str = ""
    """Check only this one, and fail if it is unavailable."""
    coc_compress: Literal["off", "int8"] = "off"
    """Check only the compressed calls. They are among the checks in any case."""
    device: Device = "auto"
    """auto takes CUDA, else Ascend, else the CPU."""
