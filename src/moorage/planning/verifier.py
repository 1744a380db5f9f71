"""Checks a plan against the config, the hardware and the memory model. It shares no code with the packing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil

from moorage.planning.rules import judge_settings
from moorage.sizing.memory import footprint, host_bytes
from moorage.sizing.profiles import Profile, profile_for
from moorage.sizing.settings import Settings, settings_for
from moorage.sizing.shape import ModelShape
from moorage.spec.catalogue import matches
from moorage.spec.cluster import Card, Cluster
from moorage.spec.config import Config
from moorage.spec.findings import Severity
from moorage.spec.plan import Replica

Place = tuple[str, int | None]
"""A node and one of its cards or, with None, its RAM."""

_USERS_KEYS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("enforce_eager", "dtype", "runner"),
)


def verify(
    config: Config,
    cluster: Cluster,
    shapes: Mapping[str, ModelShape],
    counts: Mapping[str, int],
    replicas: Sequence[Replica],
    on_demand: Sequence[Replica],
    recoveries: Mapping[Place, Sequence[Replica]],
    survive: str | None,
) -> list[str]:
    """Everything that is wrong with a plan. `recoveries` holds the replicas that would start after each loss."""
    check = _Check(config, cluster, shapes)
    everything = [*replicas, *on_demand, *(each for moved in recoveries.values() for each in moved)]
    if faults := [f"{replica.name}: {fault}" for replica in everything for fault in check.place(replica)]:
        return faults
    faults += [f"{replica.name}: {fault}" for replica in everything for fault in check.size(replica)]
    if Counter(replica.model for replica in replicas) != +Counter(counts):
        faults.append("the replicas are not those asked for")
    if sorted(replica.model for replica in on_demand) != sorted(name for name in counts if not counts[name]):
        faults.append("a min: 0 model has no place to start")
    if len({(replica.model, replica.max_model_len) for replica in everything}) != len(counts):
        faults.append("replicas of one model differ in length")

    load = check.load(replicas)
    faults += check.overfull(load, load)
    for replica in on_demand:
        faults += check.overfull(load, check.load([replica]), on_top=True)
    victims = defaultdict(list)
    for replica in replicas if survive else ():
        for place in {(rank.node, rank.gpu if survive == "gpu" else None) for rank in replica.ranks}:
            victims[place] += [replica] if survive == "node" or place[1] is not None else []
    for lost, dead in victims.items():
        moved = recoveries.get(lost, ())
        change = check.load(moved)
        if lost in change or sorted(each.model for each in moved) != sorted(each.model for each in dead):
            faults.append(f"the loss of {lost} is not made good")
        change.subtract(check.load(dead))
        faults += check.overfull(load, change, on_top=True)
    return faults


class _Check:
    def __init__(self, config: Config, cluster: Cluster, shapes: Mapping[str, ModelShape]) -> None:
        self.config, self.shapes = config, shapes
        self.engines = {node.name: node.engines or {} for node in cluster.nodes}
        self.cards: dict[Place, Card | None] = {}
        self.capacity: dict[Place, float] = {}
        for node in cluster.nodes:
            rules = config.nodes.get(node.name)
            if rules and rules.drain:
                continue
            self.capacity[node.name, None] = float("inf") if node.memory_bytes is None else node.memory_bytes
            if not cluster.has_gpus:
                self.cards[node.name, None] = None
                self.capacity[node.name, None] -= config.reserve
            for gpu in node.gpus:
                if not (rules and gpu.index in rules.exclude_gpus):
                    self.cards[node.name, gpu.index] = gpu.card
                    self.capacity[node.name, gpu.index] = gpu.card.total_bytes - gpu.used_bytes - config.reserve

    def place(self, replica: Replica) -> Iterator[str]:
        model, places = self.config.models[replica.model], [(rank.node, rank.gpu) for rank in replica.ranks]
        nodes, width = [node for node, _ in places], replica.tensor_parallel_size
        if not all(place in self.cards for place in places):
            yield "a rank is on a device that may not be used"
            return
        if len(places) != width * replica.pipeline_parallel_size:
            yield "the ranks do not match the parallel sizes"
        if any(count > 1 and gpu is not None for (_, gpu), count in Counter(places).items()):
            yield "two ranks share a card"
        if len(set(Counter(nodes).values())) > 1 or nodes != sorted(nodes, key=nodes.index):
            yield "its nodes do not each hold an equal run of ranks"
        if replica.engine == "builtin" and len(set(nodes)) > 1:
            yield "the built-in engine crosses nodes"
        versions = {self.engines[node].get(replica.engine) for node in nodes}
        if model.engine not in ("auto", replica.engine) or None in versions or len(versions) > 1:
            yield "its nodes do not all have its engine at one version"
        for card in {self.cards[place] for place in places} if model.gpu else ():
            if not (card and any(matches(card, wanted) for wanted in model.gpu)):
                yield "a rank is on a card that the model does not accept"
        groups = (
            {(place[0], self.cards[place]) for place in places[at : at + width]} for at in range(0, len(places), width)
        )
        if not (model.tensor_parallel_size or model.pipeline_parallel_size) and any(len(each) > 1 for each in groups):
            yield "tensor parallelism crosses nodes or kinds of card"
        if len(replica.layers_per_stage) != replica.pipeline_parallel_size or min(replica.layers_per_stage) < 1:
            yield "a stage has no layers"

    def size(self, replica: Replica) -> Iterator[str]:
        model, shape, (profile, settings) = (
            self.config.models[replica.model],
            self.shapes[replica.model],
            self._run(replica),
        )
        cards, width = [self.cards[rank.node, rank.gpu] for rank in replica.ranks], replica.tensor_parallel_size
        for key in (*_USERS_KEYS, *(["gpu_memory_utilization"] if cards[0] else [])):
            if getattr(model, key) not in (None, getattr(replica, key)):
                yield f"{key} is not what the user wrote"
        if sum(replica.layers_per_stage) != shape.layers:
            yield "the stages do not hold every layer"
        if replica.max_model_len < (model.max_model_len or min(2048, shape.max_length)):
            yield "its length is below the floor"
        for card in set(cards):
            findings = judge_settings(replica.model, shape, profile, settings, card)
            yield from (finding.message for finding in findings if finding.severity is Severity.ERROR)
        smallest = [
            min(cards[at : at + width], key=lambda card: card.total_bytes if card else 0)
            for at in range(0, len(cards), width)
        ]
        stages = footprint(shape, profile, settings, smallest)
        for number, (rank, card) in enumerate(zip(replica.ranks, cards, strict=True)):
            stage = stages[number // width]
            if card and rank.budget_bytes != ceil((replica.gpu_memory_utilization or 0) * card.total_bytes):
                yield "a budget is not the replica's share of that card"
            if rank.weights_bytes + rank.overhead_bytes + rank.kv_cache_bytes != rank.budget_bytes:
                yield "a budget is not the sum of its parts"
            if rank.weights_bytes < stage.weights_bytes or rank.overhead_bytes < stage.overhead_bytes:
                yield "a rank counts less than the memory model does"
            if rank.context_bytes < stage.context_bytes:
                yield "a rank's CUDA context is not counted"
            if rank.kv_cache_bytes < stage.cache_bytes_for(model.concurrency or 1):
                yield "a rank's cache is too small"

    def load(self, replicas: Iterable[Replica]) -> Counter[Place]:
        load: Counter[Place] = Counter()
        for replica in replicas:
            host = host_bytes(*self._run(replica))
            for rank in replica.ranks:
                load[rank.node, rank.gpu] += rank.budget_bytes + rank.context_bytes
                load[rank.node, None] += 0 if rank.gpu is None else host
        return load

    def overfull(self, load: Counter[Place], change: Counter[Place], *, on_top: bool = False) -> list[str]:
        return [
            f"{place} is overfull" for place in change if load[place] + on_top * change[place] > self.capacity[place]
        ]

    def _run(self, replica: Replica) -> tuple[Profile, Settings]:
        """As the engine will be told to run it."""
        profile = profile_for("vllm" if replica.engine == "vllm" else "builtin", replica.engine_version)
        card = self.cards[replica.ranks[0].node, replica.ranks[0].gpu]
        usual = settings_for(self.config.models[replica.model], self.shapes[replica.model], profile, card)
        return profile, replace(usual, **{key: getattr(replica, key) for key in (*_USERS_KEYS, "layers_per_stage")})
