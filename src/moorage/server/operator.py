"""What the admin routes, the dashboard and the metrics page may ask of a running server."""

from collections.abc import Mapping
from typing import Any, Protocol

from moorage.spec.change import Outcome
from moorage.spec.measurement import Metrics
from moorage.spec.routes import Load
from moorage.spec.status import Status


class Operator(Protocol):
    def status(self, loads: Mapping[str, Load]) -> Status:
        """For any thread. Its time grows with the fleet, so it is not called on the requests' loop."""

    def engine_metrics(self) -> Mapping[str, Metrics]:
        """The latest of each running engine, by its endpoint's id. For any thread; the result never changes."""

    def tokens(self) -> Mapping[str, Metrics]:
        """For each model, the tokens of all the engines that it has had. For any thread; the result never changes."""

    async def apply(self, request: dict[str, Any]) -> Outcome:
        """An `ApplyRequest`, which may also cancel or undo. A change that has begun goes on if this is cancelled."""
