"""What vLLM's log says: the memory that it measured, and why it failed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from moorage.engines.failures import advice_for, find_failure, without_colour
from moorage.engines.vllm.failures import SIZE, TEXTS
from moorage.spec.failure import Failure, WouldFit
from moorage.spec.findings import Code
from moorage.spec.measurement import Measurement
from moorage.spec.units import GIB

_START = re.compile(r"Initializing a V\d LLM engine")
_LATER_STAGE = re.compile(r"\(\w*Worker[\w ]*PP[1-9]")
_COUNT = r"(\d[\d,]{0,20})"
_CACHE = (
    rf"Extended KV cache to \d+ blocks \({SIZE} GiB\)",
    rf"larger than the available KV cache memory \({SIZE} GiB\)",
    rf"KV cache blocks \({SIZE} GiB\) fit within",
    rf"Available KV cache memory: {SIZE} GiB",
    rf"(?:Explicitly|Auto) set \({SIZE}/[\d.]+\) GiB for KV cache",  # On a CPU.
)
"""The last word first: from 0.34, what is "available" is only an estimate, and the cache is sized after warming up."""


def read_log(lines: Sequence[str]) -> Measurement | Failure | None:
    measured = _measurement(_last_start([without_colour(line) for line in lines]))
    failure = find_failure(lines, TEXTS)
    if failure is None:
        return measured
    deficit = -(measured.kv_cache_bytes or 0) if measured else 0
    if failure.code is Code.KV_CACHE_TOO_SMALL and failure.would_fit == WouldFit() and deficit > 0:
        fit = WouldFit(more_bytes=deficit)
        failure = replace(failure, would_fit=fit, advice=advice_for(fit))
    return replace(failure, measured=measured)


def _last_start(lines: Sequence[str]) -> Sequence[str]:
    """A container's log holds one start after another."""
    return lines[max((number for number, line in enumerate(lines) if _START.search(line)), default=0) :]


def _measurement(lines: Sequence[str]) -> Measurement | None:
    # Stages hold different layers, and the first is the only one that logs its sizes in every release.
    first_stage = "\n".join(line for line in lines if "GiB" in line and not _LATER_STAGE.search(line))

    def size(worst: Callable[[list[float]], float], *patterns: str) -> int | None:
        """From the first of the patterns that any rank has logged."""
        found = next(filter(None, (re.findall(pattern, first_stage) for pattern in patterns)), None)
        return round(worst([float(each) for each in found]) * GIB) if found else None

    weights = size(max, rf"Model loading took {SIZE} GiB", rf"{SIZE} GiB for weight,")
    consumed = size(max, rf"{SIZE} GiB for consumed memory")
    non_torch = size(max, rf"{SIZE} GiB for non-torch memory")
    measured = Measurement(
        weights_bytes=weights,
        kv_cache_bytes=size(min, *_CACHE),
        kv_cache_tokens=_tokens("\n".join(line for line in lines if " tokens" in line)),
        activation_bytes=size(max, rf"{SIZE} GiB kept for transient activations", rf"{SIZE} GiB for peak activation"),
        non_torch_bytes=consumed - weights if consumed and weights else non_torch,
        graph_bytes=size(max, rf"CUDA graph pool memory: {SIZE} GiB \(actual\)", rf"{SIZE} GiB for CUDAGraph memory"),
        estimated_graph_bytes=size(max, rf"\(actual\), {SIZE} GiB \(estimated\)"),
        total_bytes=size(min, rf"/{SIZE} GiB\) on startup"),
        free_at_start_bytes=size(min, rf"\({SIZE}/[\d.]+ GiB\) on startup"),
        free_after_warmup_bytes=size(min, rf"Memory after warmup: {SIZE} GiB free"),
    )
    return None if measured == Measurement() else measured


def _tokens(text: str) -> int | None:
    """The count is exact, but older releases understate it for windows and recurrent layers. Concurrency is rounded."""
    counted = min(map(_whole, re.findall(rf"KV cache size: {_COUNT} tokens", text)), default=None)
    concurrencies = re.findall(rf"Maximum concurrency for {_COUNT} tokens per request: {SIZE}x", text)
    if not concurrencies:
        return counted
    held, length = min((round(_whole(length) * float(times)), _whole(length)) for length, times in concurrencies)
    return counted if counted is not None and abs(counted - held) <= length / 200 + 1 else held


def _whole(text: str) -> int:
    return int(text.replace(",", ""))
