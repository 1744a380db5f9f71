"""A replica's settings as `engine_kwargs`, which reach vLLM without passing its command line."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moorage.engines.vllm import engine_options
from moorage.formats.writers.job import Job
from moorage.formats.writers.launch import revisions
from moorage.formats.writers.ray_serve.reservations import WHOLE, Reservation
from moorage.spec.engine_args import flag_name
from moorage.spec.plan import Replica


def engine_kwargs(job: Job, wanted: Reservation) -> dict[str, Any]:
    replica, model = wanted.replica, job.model(wanted.replica)
    options = {
        **revisions(job, replica),
        **engine_options(replica, model),
        "tokenizer": model.tokenizer,
        "chat_template": model.chat_template,
    }
    if wanted.parts < WHOLE:
        # Ray starts a card's engines together, and one that measures free memory would count its neighbours'.
        options["kv_cache_memory_bytes"] = _fixed_cache(replica, model.concurrency or 1) or None
    return {key: value for key, value in options.items() if value is not None} | as_keywords(model.engine_args)


def _fixed_cache(replica: Replica, requests: int) -> int:
    """Nothing is measured, so the margin stays free, unless the requests that were asked for need it."""
    whole = min(rank.kv_cache_bytes for rank in replica.ranks)
    safe = min(rank.kv_cache_bytes - rank.margin_bytes for rank in replica.ranks)
    needed = -(-whole * requests * replica.max_model_len // max(replica.kv_cache_tokens, 1))
    return min(max(safe, needed), whole)


def as_keywords(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """Does what vLLM's parser would: dashes, `no-` before a switch, `option.field`, and JSON given as text."""
    keywords: dict[str, Any] = {}
    for key, value in engine_args.items():
        name, fields = flag_name(key), key.split(".")[1:]
        if value is None:
            continue
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        *parents, last = name, *fields
        section = keywords
        for parent in parents:
            inner = section.get(parent)
            section[parent] = section = dict(inner) if isinstance(inner, Mapping) else {}
        section[last] = _decoded(value)
    return keywords


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(json.JSONDecodeError):
            return json.loads(value)
    return value
