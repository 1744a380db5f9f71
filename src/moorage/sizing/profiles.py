"""How each engine, release by release, spends memory and fills in what is left out."""

import re
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal

from moorage.sizing.fitted import FITTED, Fitted
from moorage.spec.cluster import Card
from moorage.spec.findings import Code, InputError, error
from moorage.spec.units import GIB

Engine = Literal["vllm", "builtin"]
Release = tuple[int, int, int]
NEWEST_VLLM = "0.35.0"
NEVER = 2**62


@dataclass(frozen=True)
class Profile:
    """The defaults describe the first vLLM; `_CHANGES` brings them up to a release."""

    engine: Engine
    version: str
    release: Release

    # What it chooses
    gpu_memory_utilization: float = 0.9
    """The share of a card that it takes when it is given none."""
    chunks_prompts_over: int = NEVER
    """With a `max_model_len` up to this, a prompt is read in one step, so a step is as long as a request."""
    step_tokens: int = 2048
    sequences: int = 256
    large_card_batches: tuple[tuple[int, int, int], ...] = ()
    """From this much memory: this many sequences, and this many tokens in a step. Largest first."""
    a100_is_large: bool = True
    fits_dtype_to_card: bool = False
    scales_yarn_length: bool = True
    starts_longrope_unscaled: bool = False
    first_engine_below: float = 0
    """On cards below this compute capability it falls back to its first engine, V0."""

    # What it counts
    sampler_bytes: float = 38
    """For each logit while profiling. Sorting for top-p takes most of it, until a kernel replaces the sort."""
    counts_context: bool = False
    """The CUDA context comes out of the budget, and so does whatever other processes hold on the card."""
    measures_whole_card: bool = False
    """It takes all that is in use on the card for its own, so other processes count against its share."""
    counts_graphs: bool = False
    counts_allocator_slack: bool = False
    connects_before_measuring: bool = False
    """The first NCCL communicator is made before the baseline is taken, and so lies outside the budget."""
    library_scale: int = 1
    keeps_expert_workspace: bool = False
    compiling_copies_embedding: bool = False
    expands_nested_scales: bool = False
    swap_bytes: int = 4 * GIB
    """Host memory pinned for each rank."""

    # How it caches
    caches_latents: bool = False
    frees_windows: bool = False
    frees_chunks: bool = False
    overlaps_steps: bool = False
    """It keeps room in a window for every step in flight, and a second copy of a recurrent state."""

    # What it refuses
    checks_free_memory: bool = False
    """It stops at once when less than its share of the card is free."""
    refuses_unstable_float16: bool = False

    fitted: Fitted = FITTED

    def on(self, card: Card | None) -> "Profile":
        """This release as it runs on that card."""
        too_old = card and card.compute_capability and card.compute_capability < self.first_engine_below
        return _first_engine(self) if too_old else self


_LARGE, _LARGEST = (70 * GIB, 1024, 8192), (160 * GIB, 1024, 16384)

_CHANGES: dict[Release, dict[str, Any]] = {
    (0, 2, 5): {"measures_whole_card": True},
    (0, 3, 1): {"measures_whole_card": False},
    (0, 5, 1): {"chunks_prompts_over": 32768, "step_tokens": 512},
    (0, 6, 4): {"counts_context": True},
    (0, 6, 5): {"counts_context": False, "step_tokens": 2048},
    (0, 7, 1): {"caches_latents": True},
    (0, 8, 0): {
        "chunks_prompts_over": 0,
        "sequences": 1024,
        "large_card_batches": (_LARGE,),
        "first_engine_below": 8.0,
        "counts_context": True,
        "counts_allocator_slack": True,
    },
    (0, 8, 4): {"sequences": 256},
    (0, 9, 0): {"a100_is_large": False, "fits_dtype_to_card": True, "swap_bytes": 0},
    (0, 9, 1): {
        "counts_context": False,
        "counts_allocator_slack": False,
        "checks_free_memory": True,
        "frees_windows": True,
        "refuses_unstable_float16": True,
    },
    (0, 10, 0): {"expands_nested_scales": True},
    (0, 11, 0): {"first_engine_below": 0, "connects_before_measuring": True},
    (0, 12, 0): {"starts_longrope_unscaled": True},
    (0, 13, 0): {"keeps_expert_workspace": True},
    (0, 15, 0): {"frees_chunks": True},
    (0, 17, 0): {"sampler_bytes": 14.5},
    (0, 18, 0): {"library_scale": 2},
    (0, 20, 0): {"gpu_memory_utilization": 0.92, "counts_graphs": True, "compiling_copies_embedding": True},
    (0, 26, 0): {"large_card_batches": (_LARGEST, _LARGE), "counts_allocator_slack": True, "overlaps_steps": True},
    (0, 29, 0): {"sampler_bytes": 10, "scales_yarn_length": False},
}

_BUILTIN: dict[str, Any] = {
    "chunks_prompts_over": 0,
    "fits_dtype_to_card": True,
    "scales_yarn_length": False,
    "swap_bytes": 0,
}


def profile_for(engine: Engine, version: str | None = None) -> Profile:
    """None is the newest release known, and a later one is taken to behave as that does."""
    if engine == "builtin":
        return Profile("builtin", version or "0", (0, 0, 0), **_BUILTIN)
    return _vllm((version or NEWEST_VLLM).strip())


@lru_cache(maxsize=256)
def _vllm(version: str) -> Profile:
    match = re.fullmatch(r"v?((\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?:[-+._a-z][-+.\w]{0,80})?)", version, re.I | re.A)
    if not match:
        message = f"{version!r:.60} is not a vLLM release"
        raise InputError(error(Code.INVALID_INPUT, message, f"write it as `vllm --version` does: {NEWEST_VLLM}"))
    release = int(match[2]), int(match[3]), int(match[4] or 0)
    if release[:2] in ((0, 0), (0, 1)) and "dev" in version:
        # What a build from a checkout with no tags calls itself.
        release = _vllm(NEWEST_VLLM).release
    changed = {
        name: value for since, changes in _CHANGES.items() if since <= release for name, value in changes.items()
    }
    return Profile("vllm", match[1], release, **changed)


@cache
def _first_engine(profile: Profile) -> Profile:
    return replace(
        profile,
        chunks_prompts_over=32768,
        sequences=256,
        counts_context=False,
        counts_allocator_slack=False,
        frees_windows=False,
        checks_free_memory=False,
        swap_bytes=4 * GIB,
        large_card_batches=(),
        first_engine_below=0,
    )
