"""Whether an engine accepts a model with these settings on this card. Memory is judged elsewhere."""

from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Card
from moorage.spec.findings import Code, Finding, Location, error


def judge_settings(
    name: str, shape: ModelShape, profile: Profile, settings: Settings, card: Card | None
) -> list[Finding]:
    """Each finding's location is the key at fault, such as `dtype`, for the caller to resolve to a line."""
    findings, ranks = [], settings.tensor_parallel_size
    if shape.heads % ranks or (shape.kv_heads % ranks and ranks % shape.kv_heads):
        message = f"{name} has {shape.heads} attention heads, which {ranks} ranks cannot share"
        findings.append(
            error(Code.HEADS_NOT_DIVISIBLE, message, model=name, location=Location(path="tensor_parallel_size"))
        )
    if settings.max_model_len > shape.max_length:
        message = f"{name} reads at most {shape.max_length:,} tokens"
        findings.append(error(Code.CONTEXT_BEYOND_MODEL, message, model=name, location=Location(path="max_model_len")))
    return findings
