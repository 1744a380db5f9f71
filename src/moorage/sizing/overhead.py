"""What a rank needs beyond its weights and its cache, and how far we may be wrong about it."""

import re
from dataclasses import dataclass

from moorage.sizing import builtin
from moorage.sizing.activations import encoder_bytes, peak_bytes
from moorage.sizing.profiles import Profile
from moorage.sizing.settings import Settings
from moorage.sizing.shape import ModelShape
from moorage.sizing.stage import Stage
from moorage.spec.cluster import Card
from moorage.spec.units import GIB, MIB

BASE_MARGIN = 384 * MIB
ALLOCATOR_SLACK = 200 * MIB
"""Reserved by torch and not in use. Two start-ups are too few to fit it, so it is set to cover the larger."""
LARGEST_GRAPH = 512
GRAPH_POOL_BYTES = 64 * MIB
_SWITCHED = re.compile(r"\b(H100|H200|H800|H20|B100|B200|B300|GB200|GB300)\b(?!.*(PCIe|NVL))", re.I)
_MESHED = re.compile(r"\b(A100|A800|V100)\b(?!.*PCIe)", re.I)

# Resident memory of vLLM on a CPU, weights and cache aside: its API server with its scheduler, and each rank.
VLLM_SERVER_BYTES, VLLM_RANK_BYTES = 1200 * MIB, 640 * MIB


@dataclass(frozen=True)
class Overhead:
    inside_bytes: int
    outside_bytes: int
    """On the card, but not counted against the engine's share."""
    margin_bytes: int


def overhead_of(
    shape: ModelShape, stage: Stage, profile: Profile, settings: Settings, card: Card | None, weights_bytes: int
) -> Overhead:
    doubt = _doubt_about_model(shape, stage, settings, weights_bytes)
    if card is None:
        inside = _on_cpu(shape, stage, profile, settings)
        return Overhead(inside, 0, inside // 10 + doubt)
    if profile.engine == "builtin":
        # Its budget caps torch's allocator alone.
        inside = builtin.gpu_overhead(shape, stage, settings)
        outside = _context(card) + _library_bytes(profile, card) + _link_bytes(profile, settings, card)
        return Overhead(inside, outside, BASE_MARGIN + inside // 10 + doubt)
    return _vllm_on_gpu(shape, stage, profile, settings, card, doubt)


def _on_cpu(shape: ModelShape, stage: Stage, profile: Profile, settings: Settings) -> int:
    if profile.engine == "builtin":
        return builtin.cpu_overhead(shape, stage, settings)
    server = VLLM_SERVER_BYTES // settings.tensor_parallel_size if stage.first else 0
    return server + VLLM_RANK_BYTES + 2 * peak_bytes(shape, stage, profile, settings)


def _vllm_on_gpu(
    shape: ModelShape, stage: Stage, profile: Profile, settings: Settings, card: Card, doubt: int
) -> Overhead:
    peak = peak_bytes(shape, stage, profile, settings)
    links, graphs, context = (
        _link_bytes(profile, settings, card),
        _graph_bytes(stage, profile, settings),
        _context(card),
    )
    inside = peak + _library_bytes(profile, card) + links
    inside += ALLOCATOR_SLACK if profile.counts_allocator_slack else 0
    inside += context * profile.counts_context + graphs * profile.counts_graphs
    outside = context * (not profile.counts_context) + graphs * (not profile.counts_graphs)
    if profile.connects_before_measuring and settings.tensor_parallel_size * settings.pipeline_parallel_size > 1:
        outside += profile.fitted.links_direct
    doubt += _compile_spike(shape, stage, profile, settings, peak)
    # Few start-ups show NCCL without an NVSwitch, and its buffers depend on how the cards are wired.
    doubt += 0 if _SWITCHED.search(card.name) else links // 2
    return Overhead(inside, outside, BASE_MARGIN + inside // 10 + doubt)


def _doubt_about_model(shape: ModelShape, stage: Stage, settings: Settings, weights_bytes: int) -> int:
    """Kernels repack quantized weights; the largest image depends on files that we do not read."""
    share = 0.02 if settings.quantization else 0.005
    if not shape.known:
        share += 0.05 if shape.weighed else 0.15
    unmeasured = GIB // 2 if stage.recurrent or not shape.known else 0
    return int(share * weights_bytes) + encoder_bytes(shape, settings) // 8 + min(unmeasured, weights_bytes)


def _compile_spike(shape: ModelShape, stage: Stage, profile: Profile, settings: Settings, peak: int) -> int:
    """With an empty compile cache, some start-ups have peaked at the size of the rank's embedding instead."""
    if not profile.compiling_copies_embedding or settings.enforce_eager or not stage.first:
        return 0
    return max(shape.vocab_size * shape.hidden_size * settings.value_bytes // settings.tensor_parallel_size - peak, 0)


def _is_hopper_class(card: Card) -> bool:
    """A card of unknown capability is given the larger figures."""
    return 9 <= (card.compute_capability or 9) < 11


def _context(card: Card) -> int:
    """It grows with the card's multiprocessors, for which the size of its memory stands in."""
    return min(200 * MIB + card.total_bytes // 128, 620 * MIB if _is_hopper_class(card) else 500 * MIB)


def _library_bytes(profile: Profile, card: Card) -> int:
    hopper = _is_hopper_class(card)
    workspace = (32 if hopper else 8) * MIB  # cuBLAS's, which torch allocates.
    return workspace + profile.library_scale * (
        profile.fitted.libraries_hopper if hopper else profile.fitted.libraries_other
    )


def _link_bytes(profile: Profile, settings: Settings, card: Card) -> int:
    if settings.tensor_parallel_size == 1:
        piped = settings.pipeline_parallel_size > 1 and not profile.connects_before_measuring
        return profile.fitted.links_direct if piped else 0
    switched = profile.fitted.links_switched + settings.tensor_parallel_size * profile.fitted.links_per_rank
    if _SWITCHED.search(card.name):
        return switched
    if _MESHED.search(card.name):
        # NVLink without multicast. No start-up that we have shows it, so it is put halfway.
        return (switched + profile.fitted.links_direct) // 2
    return profile.fitted.links_direct


def _graph_bytes(stage: Stage, profile: Profile, settings: Settings) -> int:
    if settings.enforce_eager:
        return 0
    largest = min(2 * settings.max_num_seqs, settings.step_tokens, LARGEST_GRAPH)
    each = profile.fitted.graphs_per_expert_layer if stage.experts else profile.fitted.graphs_per_layer
    return GRAPH_POOL_BYTES + stage.layers * each * largest // LARGEST_GRAPH
