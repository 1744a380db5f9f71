"""Every setting that decides a replica's memory, with nothing left open."""

from dataclasses import dataclass

from moorage.sizing.profiles import Profile
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Card
from moorage.spec.config import Dtype, ModelConfig, Runner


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


def settings_for(model: ModelConfig, shape: ModelShape, profile: Profile, card: Card | None) -> Settings:
    """What the user wrote, and the rest as the engine would choose it on that card. None is a CPU."""
    stages = model.pipeline_parallel_size or 1
    return Settings(
        runner=model.runner or shape.runner,
        dtype=model.dtype or (shape.dtype if card else "float32"),
        tensor_parallel_size=model.tensor_parallel_size or 1,
        pipeline_parallel_size=stages,
        layers_per_stage=even_stages(shape.layers, stages),
        enable_expert_parallel=model.enable_expert_parallel,
        quantization=model.quantization or shape.quantization,
        kv_cache_dtype=model.kv_cache_dtype,
        max_model_len=model.max_model_len or shape.max_length,
        max_num_seqs=model.max_num_seqs or (256 if card else 16),
        max_num_batched_tokens=model.max_num_batched_tokens or (2048 if card else 512),
        enforce_eager=bool(model.enforce_eager),
        extra_memory=model.extra_memory or 0,
        trust_remote_code=model.trust_remote_code,
    )


def even_stages(layers: int, stages: int) -> tuple[int, ...]:
    """As vLLM splits them: spare layers go to the stages before the last, which also holds the output layer."""
    each, spare = divmod(layers, stages)
    return tuple(each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages))
