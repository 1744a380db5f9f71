"""The engine's routes that clients may reach. No other request is passed on."""

import re
from dataclasses import dataclass

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


@dataclass(frozen=True)
class Dialect:
    takes_defaults: bool = False
    """A model's defaults are fields of OpenAI's three classic routes."""
    last_event: re.Pattern[bytes] = re.compile(rb"(?m)^data: ?\[DONE\]")
    """What marks the proper end of a stream."""
    names_events: bool = False


INFERENCE_PATHS = {
    CHAT: Dialect(takes_defaults=True),
    COMPLETIONS: Dialect(takes_defaults=True),
    "/v1/embeddings": Dialect(takes_defaults=True),
    "/v1/responses": Dialect(
        names_events=True, last_event=re.compile(rb"(?m)^event: ?response\.(completed|incomplete|failed)")
    ),
    "/v1/messages": Dialect(names_events=True, last_event=re.compile(rb"(?m)^event: ?message_stop")),
    "/v1/messages/count_tokens": Dialect(),
    "/v1/rerank": Dialect(),
    "/v2/rerank": Dialect(),
    "/rerank": Dialect(),
    "/v1/score": Dialect(),
    "/score": Dialect(),
    "/tokenize": Dialect(),
    "/detokenize": Dialect(),
}
