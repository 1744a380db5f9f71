"""One replica on equal cards, laid out as the engine would: the cache gets all that its share leaves."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moorage.sizing.features import missing_features, unusable_quantization
from moorage.sizing.memory import StageMemory, footprint
from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.sizing.splits import usable_ranks
from moorage.spec.cluster import Card
from moorage.spec.config import Dtype, ModelConfig
from moorage.spec.findings import Code, Finding, Fix, Location, Report, Severity
from moorage.spec.units import format_size

LENGTH_STEP = 1024


@dataclass(frozen=True)
class Estimate(Report):
    """Sizes are for one rank. Where pipeline stages differ, they are the tightest one's."""

    weights_bytes: int
    """For the heaviest rank, which need not be the tightest."""
    overhead_bytes: int
    kv_cache_bytes: int
    """Negative when the weights and the overhead alone exceed the budget."""
    margin_bytes: int
    """The part of the cache that is not counted on, in case the estimate is wrong."""
    kv_cache_tokens: int
    budget_bytes: int
    context_bytes: int
    """What the process takes on the card outside its budget."""
    model: str
    gpu: str
    engine: str
    engine_version: str
    dtype: Dtype
    quantization: str | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    gpu_memory_utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int


@dataclass(frozen=True)
class _Fit:
    shape: ModelShape
    profile: Profile
    settings: Settings
    card: Card
    budget: int
    requests: int

    def stages(self) -> Sequence[StageMemory]:
        return footprint(self.shape, self.profile, self.settings, [self.card] * self.settings.pipeline_parallel_size)

    def cache(self, stage: StageMemory) -> int:
        return self.budget - stage.weights_bytes - stage.overhead_bytes

    def spare(self, stage: StageMemory) -> int:
        return self.cache(stage) - stage.cache_bytes_for(self.requests)

    def is_safe_with(self, settings: Settings) -> bool:
        """It runs, and with its margin."""
        case = (self.shape, self.profile, settings, self.card)
        if any(missing_features(*case)) or unusable_quantization(*case):
            return False
        changed = replace(self, settings=settings)
        return all(changed.spare(stage) >= stage.margin_bytes for stage in changed.stages())


def make_estimate(
    name: str, model: ModelConfig, shape: ModelShape, profile: Profile, settings: Settings, card: Card
) -> Estimate:
    """Its findings are about memory alone."""
    share = model.gpu_memory_utilization or profile.gpu_memory_utilization
    fit = _Fit(shape, profile, settings, card, int(card.total_bytes * share), model.concurrency or 1)
    stages = fit.stages()
    tightest, heaviest = min(stages, key=fit.cache), max(stage.weights_bytes for stage in stages)
    return Estimate(
        findings=(*_shortage(name, fit, heaviest), *_crowding(name, fit, share)),
        weights_bytes=heaviest,
        overhead_bytes=tightest.overhead_bytes,
        kv_cache_bytes=fit.cache(tightest),
        margin_bytes=tightest.margin_bytes,
        kv_cache_tokens=min(
            (stage.tokens_in(fit.cache(stage)) for stage in stages if stage.cache_bytes_for(1)), default=0
        ),
        budget_bytes=fit.budget,
        context_bytes=tightest.context_bytes,
        model=name,
        gpu=card.name,
        engine=profile.engine,
        engine_version=profile.version,
        dtype=settings.dtype,
        quantization=settings.quantization,
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        gpu_memory_utilization=share,
        max_model_len=settings.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
    )


def _shortage(name: str, fit: _Fit, heaviest: int) -> Iterator[Finding]:
    stage = min(fit.stages(), key=lambda stage: (fit.spare(stage) >= 0, fit.spare(stage) - stage.margin_bytes))
    if fit.spare(stage) >= stage.margin_bytes:
        return
    cards = f"{fit.settings.tensor_parallel_size * fit.settings.pipeline_parallel_size} x {fit.card.name}"
    need, short = stage.cache_bytes_for(fit.requests), fit.spare(stage) < 0
    message = f"{name} {'does not fit' if short else 'only just fits'} on {cards}\n{_arithmetic(fit, stage, heaviest)}"
    code = Code.KV_CACHE_TOO_SMALL if need and heaviest <= fit.budget else Code.WEIGHTS_DO_NOT_FIT
    location = Location(path="max_model_len" if code is Code.KV_CACHE_TOO_SMALL else "model")
    fixes = tuple(map(Fix, _remedies(fit))) or (Fix("use larger cards or more of them; `moorage plan` finds a layout"),)
    yield Finding(code, Severity.ERROR if short else Severity.WARNING, message, name, location, fixes)


def _arithmetic(fit: _Fit, stage: StageMemory, heaviest: int) -> str:
    if heaviest > fit.budget:
        return f"A rank holds {format_size(heaviest)} of weights, and its budget is {format_size(fit.budget)}."
    left = format_size(fit.cache(stage)) if fit.cache(stage) > 0 else "nothing"
    text = (
        f"A rank holds {format_size(stage.weights_bytes)} of weights and {format_size(stage.overhead_bytes)} "
        f"of working memory out of {format_size(fit.budget)}. That leaves {left}"
    )
    if need := stage.cache_bytes_for(fit.requests):
        asked = "a request" if fit.requests == 1 else f"{fit.requests} requests"
        text += f", and it takes {format_size(need)} to hold {asked} of {fit.settings.max_model_len:,} tokens"
    return text + (f". The estimate may be {format_size(stage.margin_bytes)} out." if fit.spare(stage) >= 0 else ".")


def _remedies(fit: _Fit) -> Iterator[str]:
    """Each has been tried, and is enough alone."""
    settings = fit.settings
    lengths = range(LENGTH_STEP, settings.max_model_len, LENGTH_STEP)
    safe = bisect_left(lengths, True, key=lambda length: not fit.is_safe_with(replace(settings, max_model_len=length)))
    if safe:
        yield f"set max_model_len to {lengths[safe - 1]}"
    for ranks in usable_ranks(fit.shape, fit.profile, settings):
        if ranks > settings.tensor_parallel_size and fit.is_safe_with(replace(settings, tensor_parallel_size=ranks)):
            yield f"set tensor_parallel_size to {ranks}"
            break
    if not settings.quantization and fit.is_safe_with(replace(settings, quantization="fp8")):
        yield "set quantization to fp8, which changes the model's answers a little"


def _crowding(name: str, fit: _Fit, share: float) -> Iterator[Finding]:
    outside = max(stage.context_bytes for stage in fit.stages())
    if fit.budget + outside > fit.card.total_bytes:
        message = (
            f"a share of {share:g} leaves too little of the {fit.card.name}\n"
            f"The engine takes about {format_size(outside)} more outside its share, such as for its CUDA context."
        )
        most = (fit.card.total_bytes - outside) * 100 // fit.card.total_bytes / 100
        advice = Fix(f"set gpu_memory_utilization to at most {most:g}" if most > 0 else "use a larger card")
        severity = Severity.ERROR if share == 1 and fit.profile.checks_free_memory else Severity.WARNING
        yield Finding(
            Code.GPU_OVERCOMMITTED, severity, message, name, Location(path="gpu_memory_utilization"), (advice,)
        )
