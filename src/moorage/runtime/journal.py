"""The recent past, in bounded memory: each model's log, and the server's events."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

from moorage.spec.status import Event

MAX_LOG_LINES = 5000
"""For each model."""
MAX_EVENTS = 200


@dataclass(frozen=True)
class LogLine:
    number: int
    """Rises through the life of the server, so that a reader can ask for what is new."""
    replica: str
    node: str
    text: str


class Journal:
    def __init__(self, on_event: Callable[[Event], None] | None = None) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._on_event = on_event
        self._logs: defaultdict[str, deque[LogLine]] = defaultdict(lambda: deque(maxlen=MAX_LOG_LINES))
        self._numbers = count(1)

    def record(self, subject: str, text: str) -> None:
        self.events.append(Event(time.time(), subject, text))
        if self._on_event:
            self._on_event(self.events[-1])

    def add_lines(self, model: str, replica: str, node: str, lines: Iterable[str]) -> None:
        self._logs[model].extend(LogLine(next(self._numbers), replica, node, text) for text in lines)

    def log_of(self, model: str, after: int = 0) -> list[LogLine]:
        return [line for line in self._logs.get(model, ()) if line.number > after]
