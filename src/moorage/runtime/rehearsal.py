"""Running a plan for described hardware on this machine's CPU. Pure."""

from collections.abc import Sequence
from dataclasses import replace

from moorage.planning.problem import Problem
from moorage.planning.replanning import as_run
from moorage.sizing.memory import footprint
from moorage.sizing.settings import settings_for
from moorage.spec.cluster import Cluster, Node
from moorage.spec.findings import CannotRunError, Code, error
from moorage.spec.plan import Rank, Replica
from moorage.spec.units import MIB, format_size

CACHE_CAP_BYTES = 512 * MIB
"""For each rank."""
MAX_NODES = 16
"""Each is a real Ray node, with processes of its own."""


def described_as(real: Node, described: Cluster | None) -> Node:
    """The described node of that name, with the engines that are really installed."""
    if described is None:
        return real
    node = next(node for node in described.nodes if node.name == real.name)
    return replace(node, engines=real.engines)


def stand_in_for(problem: Problem, replica: Replica) -> Replica:
    """The same ranks, stages and nodes; but a CPU's dtype and batches, and a cache and length within the cap."""
    model, shape = problem.config.models[replica.model], problem.shapes[replica.model]
    profile, planned = as_run(problem, replica)
    settings = replace(planned, dtype=model.dtype or "float32", enforce_eager=False)
    in_ram = [None] * replica.pipeline_parallel_size
    while settings.max_model_len > 1:
        on_cpu = settings_for(model.model_copy(update={"max_model_len": settings.max_model_len}), shape, profile, None)
        settings = replace(settings, max_num_batched_tokens=on_cpu.max_num_batched_tokens)
        stages = footprint(shape, profile, settings, in_ram)
        if all(stage.cache_bytes_for(1) <= CACHE_CAP_BYTES for stage in stages):
            break
        settings = replace(settings, max_model_len=settings.max_model_len // 2)

    ranks = []
    for number, rank in enumerate(replica.ranks):
        stage = stages[number // replica.tensor_parallel_size]
        cache = CACHE_CAP_BYTES if stage.cache_bytes_for(1) else 0
        overhead = stage.overhead_bytes + stage.margin_bytes
        ranks.append(
            Rank(rank.node, None, stage.weights_bytes + overhead + cache, stage.weights_bytes, overhead, cache, 0, 0)
        )
    return replace(
        replica,
        dtype=settings.dtype,
        max_model_len=settings.max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        gpu_memory_utilization=None,
        ranks=tuple(ranks),
    )


def check_ram(problem: Problem, replicas: Sequence[Replica], ram_bytes: int) -> None:
    needed = sum(rank.budget_bytes for replica in replicas for rank in stand_in_for(problem, replica).ranks)
    if needed > ram_bytes:
        message = f"rehearsing this plan takes {format_size(needed)} of RAM, and {format_size(ram_bytes)} is free"
        advice = "put small models in their place, with the same tensor_parallel_size and pipeline_parallel_size"
        raise CannotRunError(error(Code.HOST_MEMORY_TOO_SMALL, message, advice))
