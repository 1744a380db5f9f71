"""A config with all that was looked up for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from moorage.runtime.sources import Sources
from moorage.sizing.shape import ModelShape
from moorage.spec.config import Config


@dataclass(frozen=True)
class Deployment:
    config: Config
    shapes: Mapping[str, ModelShape]
    sources: Mapping[str, Sources]
