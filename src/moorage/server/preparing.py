"""Looks up all that a config refers to, so that what can be known to fail does so before any download."""

from moorage.controller.revision import Postponed, Revision, runs_the_same
from moorage.server.pinning import pin_sources
from moorage.sizing.hub import located, read_each
from moorage.sizing.hub_errors import HubDownError
from moorage.sizing.shape import ModelShape
from moorage.spec.config import Config, ModelConfig
from moorage.spec.findings import Finding, InputError
from moorage.spec.sources import Sources

RETRY_FAILED_SECONDS = 600
"""For a postponed model whose trouble turns out not to be the hub's."""
_NEEDS_REAL_WEIGHTS = frozenset({"bitsandbytes"})
"""Quantizations that come with a loader of their own, which an engine uses whatever it is told."""


def prepare(
    config: Config, running: Revision | None = None, *, dummy_weights: bool = False, may_postpone: bool = False
) -> Revision:
    """Blocks. A model that runs unchanged is not looked up again, so the hub need not be in reach for it.

    With `may_postpone`, one for which the hub is down is no error. Nor is one that `running` has postponed.
    """
    models = config.placed_models
    same = {name for name, it in models.items() if running and runs_the_same(running.config.models.get(name), it)}
    shapes = {name: shape for name, shape in running.shapes.items() if name in same} if running else {}
    sources = {name: running.sources[name] for name in shapes} if running else {}
    fresh = {name: model for name, model in models.items() if name not in shapes}
    postponed, problems = {}, list[Finding]()
    for name, shape in read_each(config.model_copy(update={"models": fresh})).items():
        try:
            if isinstance(shape, InputError):
                raise shape
            shapes[name], sources[name] = shape, _sources_of(fresh[name], shape, dummy_weights=dummy_weights)
        except InputError as unreadable:
            findings = [located(each, name, config) for each in unreadable.findings]
            if isinstance(unreadable, HubDownError) and (may_postpone or name in same):
                postponed[name] = Postponed(findings[0], unreadable.retry_after)
            elif name in same:
                postponed[name] = Postponed(findings[0], RETRY_FAILED_SECONDS)
            else:
                problems += findings
    if problems:
        raise InputError(*problems)
    return Revision(config, shapes, sources, postponed=postponed)


def _sources_of(model: ModelConfig, shape: ModelShape, *, dummy_weights: bool) -> Sources:
    is_dummy = dummy_weights and _NEEDS_REAL_WEIGHTS.isdisjoint((model.quantization, shape.quantization))
    return pin_sources(model, shape.revision, dummy_weights=is_dummy)
