"""What checkpoint.json holds, in each of its formats."""

from typing import TypedDict


class _LossScaler(TypedDict):
    scale: float
    growth_tracker: float
    hysteresis_tracker: float


class _Index(TypedDict):
    step: int
    updates: int
    model: dict
    layout: dict
    loss_scaler: _LossScaler | None
    files: dict[str, int]


class _Tensor1(TypedDict):
    dim: int
    blocks: int
    files: list[str]


class _Index1(_Index):
    corpus: list[int]
    tensors: dict[str, _Tensor1]


class _Piece(TypedDict):
    file: str
    start: int
    stop: int
    crc32: str


class _Shard(TypedDict):
    shape: list[int]
    pieces: list[_Piece]


class _Tensor2(TypedDict):
    dim: int
    blocks: int
    dtype: str
    shards: list[_Shard]


class _Index2(_Index):
    corpus: str
    recipe: dict
    copies: dict[str, int]
    tensors: dict[str, _Tensor2]


SCHEMAS = {1: _Index1, 2: _Index2}
