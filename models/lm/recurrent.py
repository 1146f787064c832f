"""An LSTM language model: vocabulary-parallel embedding, our LSTM, column-parallel head."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from tp_layers.collectives import gather_features
from tp_layers.linear import ColumnParallelLinear
from tp_layers.lstm import SequenceParallelLSTM, State
from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.language_model import (
    Runtime,
    common_options,
    padded_vocabulary,
    token_losses,
)


class RecurrentModel(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False
    pre_process = post_process = True

    def __init__(self, model: ModelConfig, runtime: Runtime) -> None:
        options = common_options(model, runtime)
        # Megatron's DDP and schedules need a TransformerConfig, which insists on a head count.
        heads = options["tensor_model_parallel_size"]
        super().__init__(TransformerConfig(**options, num_attention_heads=heads))
        self.shape = model
        vocabulary, sharded = padded_vocabulary(model.vocab_size), self.config.sequence_parallel
        self.embedding = tensor_parallel.VocabParallelEmbedding(
            vocabulary,
            model.width,
            init_method=self.config.init_method,
            reduce_scatter_embeddings=sharded,
            config=self.config,
        )
        common: dict[str, Any] = {
            "sequence_parallel": sharded,
            "backend": runtime.backend,
            "chunks": runtime.chunks,
            "compress": runtime.compress,
            "dtype": runtime.dtype,
        }
        dropout = model.dropout if model.layers > 1 else 0.0
        self.lstm = SequenceParallelLSTM(
            model.width, model.width, model.layers, dropout=dropout, **common
        )
        self.head = ColumnParallelLinear(model.width, vocabulary, **common)

    def set_input_tensor(self, tensor: object) -> None:
        """Megatron's schedules call this; there is no earlier stage."""

    def forward(self, tokens: Tensor, labels: Tensor, state: State | None) -> tuple[Tensor, State]:
        """tokens [batch, sequence] -> each token's loss, and the state after the last."""
        y, state = self._hidden(tokens, state)
        return token_losses(self.head(y), labels, self.shape.vocab_size), state

    def next_logits(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits that follow tokens [length]. `cache` is the previous call's, or None."""
        seen, state = cache or (0, None)
        y, state = self._hidden(tokens[None, seen:], state)
        logits = gather_features(self.head(y[-1]), self.head.group, self.head.out_features)
        return logits[0, : self.shape.vocab_size], (len(tokens), state)

    def _hidden(self, tokens: Tensor, state: State | None) -> tuple[Tensor, State]:
        x = self.embedding(tokens)  # [sequence share, batch] when sharded, else [batch, sequence]
        return self.lstm(x if self.config.sequence_parallel else x.transpose(0, 1), state)
