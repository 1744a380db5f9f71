"""Kubernetes' part: every pod gets whole cards of its own, all on one node."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moorage.formats.card_selectors import allows
from moorage.formats.form import Pod, Workload
from moorage.formats.judging.containers import seat_group
from moorage.formats.judging.ledger import Berth, Ledger
from moorage.formats.judging.terms import counted, fault
from moorage.spec.cluster import Gpu, Node
from moorage.spec.findings import Code, Finding
from moorage.spec.units import format_size

MAX_PODS = 4096
MAX_STEPS = 20_000


@dataclass(frozen=True)
class _Request:
    workload: Workload
    replica: int
    pod: Pod
    required: bool = True

    @property
    def gpus(self) -> int:
        return sum(each.gpus for each in self.pod.containers if isinstance(each.gpus, int))

    def amount(self, resource: str) -> float:
        return sum(each.requests.get(resource, 0) for each in self.pod.containers)


@dataclass(frozen=True)
class _Room:
    node: Node
    gpus: tuple[Gpu, ...]
    cpus: float
    memory: float


Placed = list[tuple[_Request, Node, tuple[Gpu, ...]]]


def seat_workloads(ledger: Ledger, workloads: Sequence[Workload]) -> list[Berth]:
    """Starts their engines, and returns the containers that are nodes of a Ray cluster for Serve."""
    requests = [
        _Request(workload, replica, pod, required=replica < workload.replicas)
        for workload in workloads
        for replica in range(max(workload.replicas, workload.most_replicas * workload.is_ray_cluster))
        for pod in workload.pods
    ][:MAX_PODS]
    berths = _berths(_Scheduler(ledger).place(requests))
    joining = [berth for group in berths.values() for berth in group if berth.container.ray and not _has_engine(group)]
    for group in berths.values():
        seat_group(
            ledger, group, joining if len(group) == 1 or not any(each.container.ray for each in group[1:]) else ()
        )
    for workload in (each for each in workloads if not (each.replicas or each.is_ray_cluster)):
        # Scaled to nothing for now, so it has only to be able to start by itself.
        for group in _berths(_Scheduler(ledger).place([_Request(workload, 0, pod) for pod in workload.pods])).values():
            seat_group(ledger, group, (), stays=False)
    of_ray = {id(workload) for workload in workloads if workload.is_ray_cluster}
    return [
        berth for (workload, _), group in berths.items() if workload in of_ray for berth in group if berth.container.ray
    ]


def _has_engine(group: Sequence[Berth]) -> bool:
    return any(berth.container.engines for berth in group)


def _berths(placed: Placed) -> dict[tuple[int, int], list[Berth]]:
    """For each replica whose pods were all placed."""
    groups: dict[tuple[int, int], list[Berth]] = {}
    counts = Counter((id(request.workload), request.replica) for request, _, _ in placed)
    for request, node, gpus in placed:
        key = id(request.workload), request.replica
        for container in request.pod.containers if counts[key] == len(request.workload.pods) else ():
            count = container.gpus if isinstance(container.gpus, int) else 0
            groups.setdefault(key, []).append(Berth(container, node, gpus[:count]))
            gpus = gpus[count:]
    return groups


class _Scheduler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._steps = ledger, 0
        self._empty = [
            _Room(node, node.gpus, node.cpus or float("inf"), node.memory_bytes or float("inf"))
            for node in ledger.cluster.nodes
        ]
        self._names = {node.name for node in ledger.cluster.nodes}

    def place(self, requests: Sequence[_Request]) -> Placed:
        """In the order given. The hardest are seated first, and other seats are tried before a pod is given up."""
        order = sorted(
            range(len(requests)),
            key=lambda at: (
                not requests[at].required,
                not requests[at].pod.hosts,
                -requests[at].gpus,
                not requests[at].pod.cards,
            ),
        )
        required = [requests[at] for at in order if requests[at].required]
        placed, rooms, stranded = self._greedily([requests[at] for at in order])
        if stranded and len(required) < 200 and (found := self._search(self._empty, required)):
            placed, stranded = found, []
        if self._ledger.described:
            self._ledger.findings += [self._why(request, required, rooms) for request in stranded[:32]]
        position = {id(request): at for at, request in enumerate(requests)}
        return sorted(placed, key=lambda each: position[id(each[0])])

    def _greedily(self, requests: Sequence[_Request]) -> tuple[Placed, list[_Room], list[_Request]]:
        placed: Placed = []
        rooms, stranded = self._empty, []
        for request in requests:
            if choice := next(self._choices(rooms, request), None):
                rooms, node, gpus = choice
                placed.append((request, node, gpus))
            elif request.required:
                stranded.append(request)
        return placed, rooms, stranded

    def _search(self, rooms: list[_Room], requests: Sequence[_Request]) -> Placed | None:
        if not requests:
            return []
        for after, node, gpus in self._choices(rooms, requests[0]):
            self._steps += len(rooms)
            rest = self._search(after, requests[1:]) if self._steps < MAX_STEPS else None
            if rest is not None:
                return [(requests[0], node, gpus), *rest]
        return None

    def _usable(self, room: _Room, pod: Pod) -> list[Gpu]:
        if self._names.intersection(pod.hosts) and room.node.name not in pod.hosts:
            return []
        return [gpu for gpu in room.gpus if not self._ledger.described or allows(pod.cards, gpu.card)]

    def _choices(self, rooms: list[_Room], request: _Request) -> Iterator[tuple[list[_Room], Node, tuple[Gpu, ...]]]:
        """The largest cards first, and among those the fullest node."""
        kinds: dict[object, tuple[tuple[int, int], int, tuple[Gpu, ...]]] = {}
        for at, room in enumerate(rooms):
            gpus = tuple(self._usable(room, request.pod)[: request.gpus])
            if (
                len(gpus) == request.gpus
                and room.cpus >= request.amount("CPU")
                and room.memory >= request.amount("memory")
            ):
                rank = -min((gpu.card.total_bytes for gpu in gpus), default=0), len(room.gpus)
                kinds.setdefault((room.gpus, room.cpus, room.memory), (rank, at, gpus))
        for _, at, gpus in sorted(kinds.values(), key=lambda kind: kind[:2]):
            room = rooms[at]
            left = tuple(gpu for gpu in room.gpus if gpu not in gpus)
            after = replace(
                room, gpus=left, cpus=room.cpus - request.amount("CPU"), memory=room.memory - request.amount("memory")
            )
            yield [*rooms[:at], after, *rooms[at + 1 :]], room.node, gpus

    def _why(self, request: _Request, required: Sequence[_Request], rooms: list[_Room]) -> Finding:
        workload, pod = request.workload, request.pod
        name = next(
            (engine.name for each in workload.pods for one in each.containers for engine in one.engines), workload.name
        )
        usable = [len(self._usable(room, pod)) for room in self._empty]
        where, pending = (
            max(pod.containers, key=lambda each: bool(each.gpus)).locate("gpus"),
            "\nThe pod stays Pending.",
        )
        if request.gpus and pod.cards and not any(usable):
            have = ", ".join(dict.fromkeys(gpu.card.name for room in self._empty for gpu in room.gpus)) or "none"
            selected = " or ".join(" and ".join(map(str, rules)) for rules in pod.cards)
            message = f"no node has a card that {workload.name} selects{pending} It asks for {selected}."
            return fault(
                Code.RESOURCE_MISSING, name, pod.cards_location, message, f"select one of the cluster's cards: {have}"
            )
        if request.gpus > max(usable):
            message = f"a pod of {workload.name} asks for {counted(request.gpus, 'GPU')}, and no node has more than {max(usable)}{pending}"
            advice = f"ask for at most {max(usable)} in a pod; a LeaderWorkerSet joins several pods into one server"
            return fault(
                Code.GROUP_EXCEEDS_NODE if sum(usable) >= request.gpus else Code.TOO_FEW_GPUS,
                name,
                where,
                message,
                advice,
            )
        if any(len(self._usable(room, pod)) >= request.gpus for room in rooms):
            asked = f"{counted(request.amount('CPU'), 'CPU')} and {format_size(int(request.amount('memory')))} of RAM"
            message = f"a pod of {workload.name} asks for {asked}, which no node has left beside its cards{pending}"
            lacks_ram = all(room.memory < request.amount("memory") for room in rooms if len(room.gpus) >= request.gpus)
            code = Code.HOST_MEMORY_TOO_SMALL if lacks_ram else Code.RESOURCE_MISSING
            return fault(code, name, where, message, "lower resources.requests, which default to the limits")
        total, cards = sum(each.gpus for each in required), sum(len(room.gpus) for room in self._empty)
        message = (
            f"no node has {counted(request.gpus, 'GPU')} left for a pod of {workload.name}\n"
            f"The pods ask for {total} in all, and the cluster has {cards}. A pod gets whole cards of one node, or stays Pending."
        )
        return fault(
            Code.TOO_FEW_GPUS,
            name,
            workload.location,
            message,
            "run fewer pods, or add nodes",
            "to share a card, start the servers in one container",
        )
