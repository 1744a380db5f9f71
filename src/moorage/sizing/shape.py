"""What sizing knows about a model: its tensors, and what each layer keeps for a request."""

from dataclasses import dataclass, field
from enum import Enum, auto

from moorage.sizing.quantization import Packing
from moorage.spec.config import Dtype, Runner


class Split(Enum):
    """How tensor parallelism divides a tensor."""

    WHOLE = auto()
    ROWS = auto()
    COLUMNS = auto()
    KV_HEADS = auto()
    """By rows, but no finer than one key-value head; further ranks hold copies."""
    VOCABULARY = auto()
    """By rows, after padding."""


@dataclass(frozen=True)
class Tensor:
    name: str
    rows: int
    columns: int = 1
    split: Split = Split.WHOLE
    linear: bool = False
    """A projection, which can be quantized and can take an adapter."""
    experts: int = 0
    """When above 0, there is one such tensor for each of this many experts."""
    packing: Packing | None = None
    """How the checkpoint quantizes it."""


@dataclass(frozen=True)
class Attention:
    """What a layer caches for each token."""

    kv_heads: int
    values_per_head: int
    """The key and the value together."""
    window: int | None = None
    chunked: bool = False
    """The window is a fixed chunk of the sequence, not one that slides."""
    latent_values: int = 0
    """Latent attention (MLA) caches this in place of the heads, whole on every rank."""
    index_bytes: int = 0
    """Sparse attention's own key."""


@dataclass(frozen=True)
class State:
    """What a recurrent layer keeps for each request, however long."""

    heads: int
    convolution_values: int
    recurrent_values: int
    float32: bool


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int


@dataclass(frozen=True)
class Layer:
    tensors: tuple[Tensor, ...]
    cache: Attention | State | None
    working_values: int
    """The most values alive for each token in a forward pass, over all ranks, the hidden states aside."""
    experts: Experts | None = None


@dataclass(frozen=True)
class Tower:
    """An image encoder and its projector."""

    tensors: tuple[Tensor, ...]
    hidden_size: int
    working_values: int
    """As a layer's, for each patch."""
    patches_per_token: int
    pixel_values_per_patch: int
    tokens_per_image: int
    """For the largest image."""


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    runner: Runner
    dtype: Dtype
    """The checkpoint's own."""
    heads: int
    kv_heads: int
    hidden_size: int
    vocab_size: int

    max_length: int
    """The model's own context, as the newest vLLM derives it."""
    yarn_length: int | None
    """What older releases derive for a model with YaRN scaling."""
    unscaled_length: int | None
    """The length that a LongRoPE model starts with when it is given none."""

    # Left out of the hash, which the planner takes thousands of times.
    stack: tuple[Layer, ...] = field(hash=False, repr=False)
    inputs: tuple[Tensor, ...] = field(hash=False, repr=False)
    """The embeddings, held by the first stage."""
    outputs: tuple[Tensor, ...] = field(hash=False, repr=False)
    """What follows the layers, in the last stage; the output layer is not among them."""
    tower: Tower | None = field(hash=False, repr=False)
    output_layer: Tensor = field(hash=False, repr=False)
    tied: bool
    """The output layer is the token embedding."""
    rotary_values: int
    """The table of rotary angles that every rank of vLLM computes while loading."""

    quantization: str | None
    """The checkpoint's method."""
    known: bool
    """False for an architecture or a quantization that is only approximated."""
    causal: bool
    has_own_code: bool
    needs_own_code: bool
    """No engine loads it, or its tokenizer, without running that code."""
    has_tp_plan: bool
    """transformers can split it over ranks."""
    overflows_float16: bool

    weighed: bool = False
    """The count was checked against the checkpoint's headers."""
    revision: str | None = None
    """The hub commit; None for a folder."""
    adapter_slots: int = 0
    """vLLM's `max_loras`."""
    adapter_rank: int = 0
    """vLLM's `max_lora_rank`."""

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def distinct_layers(self) -> list[Layer]:
        """Equal layers are one object, so this is quick."""
        return list({id(layer): layer for layer in self.stack}.values())
