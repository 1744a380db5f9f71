"""Looks up all that a config refers to, so that what can be known to fail does so before any download."""

from dataclasses import replace

from moorage.controller.revision import Revision, runs_the_same
from moorage.server.pinning import pin_sources
from moorage.sizing.hub import read_shapes
from moorage.spec.config import Config
from moorage.spec.findings import InputError

_NEEDS_REAL_WEIGHTS = frozenset({"bitsandbytes"})
"""Quantizations that come with a loader of their own, which an engine uses whatever it is told."""


def prepare(config: Config, running: Revision | None = None, *, dummy_weights: bool = False) -> Revision:
    """Blocks. A model that runs unchanged is not looked up again, so the hub need not be in reach for it."""
    shapes, sources, fresh = {}, {}, {}
    for name, model in config.placed_models.items():
        if running and runs_the_same(running.config.models.get(name), model):
            shapes[name], sources[name] = running.shapes[name], running.sources[name]
        else:
            fresh[name] = model
    shapes |= read_shapes(config.model_copy(update={"models": fresh}))
    problems = []
    for name, model in fresh.items():
        dummy = dummy_weights and _NEEDS_REAL_WEIGHTS.isdisjoint((model.quantization, shapes[name].quantization))
        try:
            sources[name] = pin_sources(model, shapes[name].revision, dummy_weights=dummy)
        except InputError as unreadable:
            where = config.locate("models", name)
            problems += [replace(finding, model=name, location=where) for finding in unreadable.findings]
    if problems:
        raise InputError(*problems)
    return Revision(config, shapes, sources)
