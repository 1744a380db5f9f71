"""What the planner is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from moorage.sizing.shape import ModelShape
from moorage.spec.cluster import Cluster
from moorage.spec.config import Config

Counts = Mapping[str, int]
"""Replicas for each model. With none, the model must be able to start beside the others."""
Survive = Literal["node", "gpu"] | None


@dataclass(frozen=True)
class Problem:
    config: Config
    cluster: Cluster
    """Every node lists its engines."""
    shapes: Mapping[str, ModelShape]

    @cached_property
    def counts(self) -> Counts:
        """By priority and then by name, so that the order of the file changes nothing."""
        models = self.config.placed_models
        in_order = sorted(models, key=lambda name: (-models[name].priority, name))
        return {name: models[name].replicas.min for name in in_order}
