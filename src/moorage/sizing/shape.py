"""What sizing knows about a model: its tensors, and what each layer keeps for a request."""

from dataclasses import dataclass

from moorage.spec.config import Dtype, Runner


@dataclass(frozen=True)
class ModelShape:
    layers: int
    max_length: int
    runner: Runner
    dtype: Dtype
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    vocab_size: int
    parameters: int
    quantization: str | None = None
    known: bool = True
    revision: str | None = None
