"""Every setting that decides a replica's memory, with nothing left open."""

from dataclasses import dataclass

from moorage.sizing.profiles import Profile
from moorage.sizing.shape import Attention, ModelShape
from moorage.spec.cluster import Card
from moorage.spec.config import Dtype, ModelConfig, Runner

# Sequences, and tokens in a step.
CPU_BATCHES = {"generate": (16, 512), "pooling": (32, 2048)}
BUILTIN_BATCHES = {"generate": (64, 2048), "pooling": (256, 8192)}
LEAST_UNCHUNKED_STEP = 2048
BFLOAT16_CAPABILITY = 8.0


@dataclass(frozen=True)
class Settings:
    runner: Runner
    dtype: Dtype
    tensor_parallel_size: int
    pipeline_parallel_size: int
    layers_per_stage: tuple[int, ...]
    """Replace it together with `pipeline_parallel_size`; see `even_stages`."""
    enable_expert_parallel: bool
    quantization: str | None
    kv_cache_dtype: str | None
    """None keeps the cache in `dtype`."""
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enforce_eager: bool
    extra_memory: int
    trust_remote_code: bool = False
    names_quantization: bool = False
    """The user wrote the method, which stops older releases from choosing a better kernel for it."""
    chunked_prefill: bool = True
    """Without it a prompt is read in one step, and vLLM wants `max_num_batched_tokens` to be `step_tokens`."""

    @property
    def step_tokens(self) -> int:
        """The most tokens in one forward pass."""
        return max(self.max_num_batched_tokens, 0 if self.chunked_prefill else self.max_model_len)

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


def settings_for(model: ModelConfig, shape: ModelShape, profile: Profile, card: Card | None) -> Settings:
    """What the user wrote, and the rest as the engine would choose it on that card. None is a CPU."""
    profile = profile.on(card)
    runner, stages = model.runner or shape.runner, model.pipeline_parallel_size or 1
    unscaled = shape.unscaled_length if profile.starts_longrope_unscaled else None
    length = model.max_model_len or unscaled or longest_request(shape, profile)
    chunked = _chunks_prompts(shape, profile, runner, length)
    sequences, tokens = _usual_batch(profile, runner, card)
    if not chunked and profile.engine == "vllm":
        tokens = max(length, tokens if profile.chunks_prompts_over == 0 else LEAST_UNCHUNKED_STEP)
    # vLLM refuses a step with fewer tokens than sequences.
    tokens = model.max_num_batched_tokens or max(tokens, model.max_num_seqs or 0)
    return Settings(
        runner=runner,
        dtype=model.dtype or _usual_dtype(shape, profile, runner, card),
        tensor_parallel_size=model.tensor_parallel_size or 1,
        pipeline_parallel_size=stages,
        layers_per_stage=even_stages(shape.layers, stages),
        enable_expert_parallel=model.enable_expert_parallel,
        quantization=model.quantization or shape.quantization,
        kv_cache_dtype=model.kv_cache_dtype,
        max_model_len=length,
        max_num_seqs=model.max_num_seqs or min(sequences, tokens),
        max_num_batched_tokens=tokens,
        enforce_eager=bool(model.enforce_eager),
        extra_memory=model.extra_memory or 0,
        trust_remote_code=model.trust_remote_code,
        names_quantization=model.quantization is not None,
        chunked_prefill=chunked,
    )


def even_stages(layers: int, stages: int) -> tuple[int, ...]:
    """As vLLM splits them: spare layers go to the stages before the last, which also holds the output layer."""
    each, spare = divmod(layers, stages)
    return tuple(each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages))


def longest_request(shape: ModelShape, profile: Profile) -> int:
    """The greatest `max_model_len` that this release accepts."""
    return (shape.yarn_length if profile.scales_yarn_length else None) or shape.max_length


def has_bfloat16(card: Card | None) -> bool:
    return card is None or (card.compute_capability or BFLOAT16_CAPABILITY) >= BFLOAT16_CAPABILITY


def _chunks_prompts(shape: ModelShape, profile: Profile, runner: Runner, length: int) -> bool:
    if not shape.causal or (runner == "pooling" and profile.engine == "builtin"):
        return False
    if profile.chunks_prompts_over == 0:
        return True
    slides = any(isinstance(layer.cache, Attention) and layer.cache.window for layer in shape.stack)
    return length > profile.chunks_prompts_over and runner == "generate" and not (slides or shape.tower)


def _usual_batch(profile: Profile, runner: Runner, card: Card | None) -> tuple[int, int]:
    if card is None:
        return CPU_BATCHES[runner]
    if profile.engine == "builtin":
        return BUILTIN_BATCHES[runner]
    if profile.a100_is_large or "a100" not in card.name.lower():
        for least_bytes, sequences, tokens in profile.large_card_batches:
            if card.total_bytes >= least_bytes:
                return sequences, tokens
    return profile.sequences, profile.step_tokens


def _usual_dtype(shape: ModelShape, profile: Profile, runner: Runner, card: Card | None) -> Dtype:
    if card is None:
        return "float32"
    if not profile.fits_dtype_to_card:
        return "float16" if shape.dtype == "float32" else shape.dtype
    usable: list[Dtype] = ["bfloat16"] if has_bfloat16(card) else []
    if not shape.overflows_float16:
        usable.insert(0 if runner == "pooling" else len(usable), "float16")
    return shape.dtype if shape.dtype in usable else next(iter(usable), "float32")
