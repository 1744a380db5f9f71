"""The table that the controller and the gateway share, on one event loop.

The controller says where each model answers. The gateway counts the requests, which is all that it changes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from moorage.engines.metrics import EngineMetrics
from moorage.spec.config import Config, ModelConfig


@dataclass(eq=False)
class Endpoint:
    """One run of one replica's server, or the server of a `url` model."""

    name: str
    url: str
    """The base of the OpenAI routes, such as `http://127.0.0.1:41234/v1`."""
    key: str | None = field(repr=False)
    served_name: str
    metrics: EngineMetrics = field(default_factory=EngineMetrics)
    lost: bool = False
    """Its engine died, stalled or was stopped: requests that are still open on it will never be answered."""
    excused: bool = False
    """It was lost with its node, or stopped by us, so none of its requests is to blame."""

    # The gateway's
    ongoing: int = 0
    answered: int = 0


@dataclass(eq=False)
class Route:
    name: str
    model: ModelConfig
    endpoints: list[Endpoint] = field(default_factory=list)
    """Those that take new requests."""
    max_model_len: int | None = None
    why_unavailable: str = "it is loading"
    worth_waiting: bool = False
    """With no endpoint: whether one is on its way, after a restart or because a waiting request will start it."""
    required: bool = True
    """Whether the server counts as ready only when this model is."""

    # The gateway's
    ongoing: int = 0
    queued: int = 0
    last_used: float = 0
    """On the monotonic clock."""


class Routes:
    def __init__(self) -> None:
        self.models: dict[str, Route] = {}
        self.by_name: dict[str, Route] = {}
        """Aliases and adapters too."""
        self.listeners: list[Callable[[], None]] = []
        """Called when the controller has changed the table, or an endpoint is lost."""

    def configure(self, config: Config) -> None:
        """A model that stays keeps its route, and with it its counts."""
        self.models = {name: self.models.get(name) or Route(name, model) for name, model in config.models.items()}
        self.by_name = {}
        for name, route in self.models.items():
            model = route.model = config.models[name]
            self.by_name |= dict.fromkeys((name, *model.aliases, *model.adapters), route)
            if model.url:
                route.endpoints = [Endpoint(name, model.url, model.api_key, model.model or name)]

    def announce(self) -> None:
        for listener in self.listeners:
            listener()

    def missing(self) -> list[Route]:
        """The models that must be up and are not."""
        return [route for route in self.models.values() if route.required and not route.endpoints]
