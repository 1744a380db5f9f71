"""The entries of `engine_args` that change a replica's memory or its rules, read as vLLM would read them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moorage.engines.vllm.entries import entries_of
from moorage.engines.vllm.releases import NEWEST


def is_on(value: object) -> bool:
    return str(value).strip().lower() not in ("false", "0", "no", "off", "none", "")


def as_keywords(engine_args: Mapping[str, Any], version: str = NEWEST) -> dict[str, Any]:
    """Does what vLLM's parser would: full names, switches, `option.field`, and JSON given as text."""
    keywords: dict[str, Any] = {}
    for name, fields, value, _ in entries_of(engine_args, version):
        *parents, last = name, *fields
        section = keywords
        for parent in parents:
            inner = section.get(parent)
            section[parent] = section = dict(inner) if isinstance(inner, Mapping) else {}
        section[last] = _decoded(value)
    return keywords


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(json.JSONDecodeError, RecursionError):
            return json.loads(value)
    return value


class Arguments:
    def __init__(self, engine_args: Mapping[str, Any]) -> None:
        self._keywords = as_keywords(engine_args)

    def switch(self, name: str) -> bool | None:
        """None when it is left out."""
        return is_on(self._keywords[name]) if name in self._keywords else None

    def text(self, *path: str) -> str | None:
        """An option's value, or that of a field inside it, in lower case."""
        value: Any = self._keywords
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        return None if value is None else str(value).strip().lower()

    @property
    def captures_full_graphs(self) -> bool:
        if mode := self.text("compilation_config", "cudagraph_mode") or self.text("cc", "cudagraph_mode"):
            return mode not in ("none", "piecewise", "0", "1")
        return not (self.text("optimization_level") in ("0", "1") or self.switch("o0") or self.switch("o1"))

    @property
    def extensible_cache(self) -> bool | None:
        """None leaves it to the release."""
        is_fixed = self.text("kv_cache_memory_bytes") or self.text("num_gpu_blocks_override")
        return False if is_fixed else self.switch("enable_extensible_kv_cache")

    @property
    def attention_backend(self) -> str | None:
        nested = self.text("attention_config", "backend") or self.text("ac", "backend")
        return self.text("attention_backend") or nested

    @property
    def state_dtype(self) -> str | None:
        named = (self.text("mamba_ssm_cache_dtype"), self.text("mamba_cache_dtype"))
        return next((each for each in named if each not in (None, "auto")), None)

    def takes_no(self, modality: str) -> bool:
        limits = self._keywords.get("limit_mm_per_prompt")
        if isinstance(limits, str):
            limits = dict(part.partition("=")[::2] for part in limits.split(","))
        return isinstance(limits, dict) and modality in limits and not is_on(limits[modality])

    @property
    def takes_no_media(self) -> bool:
        no_images = self.takes_no("image") and not is_on(self.text("limit_mm_per_prompt", "video"))
        return bool(self.switch("language_model_only")) or no_images
