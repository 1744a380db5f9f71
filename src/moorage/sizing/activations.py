"""The peak of torch's memory, beyond the weights, in the largest step that the settings allow."""

from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.sizing.stage import Stage

HIDDEN_STATES = 4
"""Alive in a layer and whole on every rank: the embeddings, the residual, the normed input and the output."""
MOST_EXPERT_TOKENS = 32768
MOST_LATENT_CONTEXT = 65536


def peak_bytes(shape: ModelShape, stage: Stage, profile: Profile, settings: Settings) -> int:
    """vLLM encodes images, runs the layers, then samples; each frees its memory before the next."""
    experts = _expert_bytes(shape, stage, settings)
    kept = experts if profile.keeps_expert_workspace else 0
    after_images = max(
        _forward_bytes(shape, stage, settings) + experts,
        _sampler_bytes(shape, stage, profile, settings) + kept,
    )
    return max(encoder_bytes(shape, settings), after_images) + _image_bytes(shape, settings)


def encoder_bytes(shape: ModelShape, settings: Settings) -> int:
    if shape.tower is None:
        return 0
    values = shape.tower.working_values // settings.tensor_parallel_size + HIDDEN_STATES * shape.tower.hidden_size
    return _image_tokens(shape, settings) * shape.tower.patches_per_token * values * settings.value_bytes


def _forward_bytes(shape: ModelShape, stage: Stage, settings: Settings) -> int:
    # A stage in a pipeline also has buffers for the hidden states and the residual that it is sent.
    hidden_states = HIDDEN_STATES + (0 if stage.first and stage.last else 2)
    values = stage.working_values // settings.tensor_parallel_size + hidden_states * shape.hidden_size
    return (settings.step_tokens * values + _expanded_latents(stage, settings)) * settings.value_bytes


def _expanded_latents(stage: Stage, settings: Settings) -> int:
    """To read a prompt, latent attention turns a stretch of its cache back into keys and values."""
    if stage.latent_attention is None:
        return 0
    values = stage.latent_attention.kv_heads * stage.latent_attention.values_per_head // settings.tensor_parallel_size
    return min(8 * settings.max_model_len, MOST_LATENT_CONTEXT) * values


def _expert_bytes(shape: ModelShape, stage: Stage, settings: Settings) -> int:
    """Two buffers with a row for each token and each expert that it is sent to."""
    if stage.experts is None:
        return 0
    width = stage.experts.width // (1 if settings.enable_expert_parallel else settings.tensor_parallel_size)
    values = max(width, shape.hidden_size) + max(2 * width, shape.hidden_size)
    return min(settings.step_tokens, MOST_EXPERT_TOKENS) * stage.experts.active * values * settings.value_bytes


def _sampler_bytes(shape: ModelShape, stage: Stage, profile: Profile, settings: Settings) -> int:
    """Every rank of the last stage holds all the logits, so tensor parallelism does not shrink this."""
    if not stage.last or settings.runner != "generate":
        return 0
    logits = min(settings.max_num_seqs, settings.step_tokens) * shape.vocab_size
    hidden_states = settings.step_tokens * shape.hidden_size * (1 if stage.first else 3)
    return int(logits * profile.sampler_bytes) + hidden_states * settings.value_bytes


def _image_bytes(shape: ModelShape, settings: Settings) -> int:
    """The pixels and their embeddings, which stay until the step ends."""
    if shape.tower is None:
        return 0
    values = shape.tower.patches_per_token * shape.tower.pixel_values_per_patch + shape.hidden_size
    return _image_tokens(shape, settings) * values * settings.value_bytes


def _image_tokens(shape: ModelShape, settings: Settings) -> int:
    return max(settings.step_tokens, shape.tower.tokens_per_image) if shape.tower else 0
