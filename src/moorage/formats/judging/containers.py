"""Engines in containers and on bare machines: which cards each sees, and where vLLM puts its ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from moorage.formats.form import Engine
from moorage.formats.judging.ledger import Berth, Ledger, Run, Slot
from moorage.formats.judging.limits import limit_findings
from moorage.formats.judging.server import Server, follows
from moorage.formats.judging.terms import advice_for, counted, fault
from moorage.formats.words import require_known
from moorage.spec.cluster import Gpu
from moorage.spec.findings import Code

VISIBLE = "CUDA_VISIBLE_DEVICES"
HAS_OWN_EXECUTOR_SINCE = (0, 5, 0)
"""Before it, every server with several ranks used Ray."""
STOPS_CHOOSING_RAY = (0, 13, 0)
HAS_NNODES_SINCE = (0, 11, 1)


def picked(gpus: Sequence[Gpu], ids: Sequence[str]) -> tuple[Gpu, ...]:
    """As CUDA reads a list: by position, up to the first entry that is no card. A UUID is some card not yet named."""
    chosen: list[Gpu] = []
    for each in map(str.strip, ids):
        unnamed = [gpu for gpu in gpus if gpu not in chosen]
        matching = gpus[int(each) :] if each.isdecimal() and len(each) < 6 else unnamed if is_uuid(each) else ()
        if not matching or matching[0] in chosen:
            break
        chosen.append(matching[0])
    return tuple(chosen)


def is_uuid(card: str) -> bool:
    return card.strip().startswith(("GPU-", "MIG-"))


def seat_group(ledger: Ledger, berths: Sequence[Berth], others: Sequence[Berth], stays: bool = True) -> None:
    """Start the engines of containers that work together. `others` can be reached through Ray or --nnodes."""
    servers = [(berth, ledger.server(engine)) for berth in berths for engine in berth.container.engines]
    leaders = [(berth, server) for berth, server in servers if not follows(server.engine)] or servers[:1]
    for berth, server in leaders:
        peers = [each for each in (*berths, *others) if each is not berth and (each.gpus or each.container.engines)]
        _Seating(ledger, berth, peers, stays).seat(server)


class _Seating:
    def __init__(self, ledger: Ledger, home: Berth, peers: Sequence[Berth], stays: bool) -> None:
        self._ledger, self._home, self._peers, self._stays = ledger, home, peers, stays

    def seat(self, server: Server) -> None:
        ledger, container = self._ledger, self._home.container
        if why := self._why_not_judged(server):
            ledger.skip(f"{server.name}: its cards and their memory", why)
            return
        home = self._exposed(server)
        if home is None:
            return
        visible = self._visible(server.engine, home)
        server = server.seeing(len(visible))
        groups = self._across_nodes(server, home) if server.nodes > 1 else self._by_executor(server, home, visible)
        slots = [Slot(berth.node.name, gpu) for berth, gpus in groups for gpu in gpus]
        for berth, gpus in groups:
            ledger.findings += limit_findings(server, berth, len(gpus))
        if any(map(is_uuid, (*(server.engine.variable(VISIBLE) or "").split(","), *_named(container.gpus)))):
            ledger.skip(f"{server.name}: its memory", "its cards are named by UUID, so which they are is not known")
        else:
            copies = range(0, len(slots) - server.ranks + 1, server.ranks)
            ledger.runs += [Run(server, tuple(slots[first:][: server.ranks]), self._stays) for first in copies]

    def _why_not_judged(self, server: Server) -> str | None:
        container = self._home.container
        if server.on_cpu or container.on_cpu:
            return "it runs on a CPU"
        if container.slices_cards:
            return "it is given slices of cards, whose size is not in the manifest"
        if (
            server.takes_every_gpu
            and container.gpus is None
            and not self._ledger.described
            and VISIBLE not in server.engine.env
        ):
            return "it uses all the cards that it finds, and no hardware was given"
        return None

    def _fault(self, code: Code, server: Server, setting: str, message: str, *fixes: str, certain: bool = True) -> None:
        where = self._home.container.locate("gpus") if setting == "gpus" else server.engine.locate(setting)
        self._ledger.findings.append(fault(code, server.name, where, message, *fixes, certain=certain))

    def _exposed(self, server: Server) -> Berth | None:
        """A container that asks for no card is judged further as if its runtime showed it all of them."""
        home, container = self._home, self._home.container
        if container.gpus != 0:
            return home
        if self._uses_ray(server, 0) and any(peer.gpus for peer in self._peers) and container.platform == "kubernetes":
            message = (
                f"{server.name} starts in a pod that has no GPU\n"
                "vLLM needs a card where its own process runs, however many the Ray workers have."
            )
            advice = advice_for(container, "gpus", max(len(peer.gpus) for peer in self._peers))
            self._fault(Code.DRIVER_WITHOUT_GPU, server, "gpus", message, f"make this pod one of the ranks: {advice}")
            return None
        message = (
            f"the container of {server.name} is given no GPU\n"
            "It sees none, unless NVIDIA's runtime has been made the machine's default."
        )
        advice = advice_for(container, "gpus", server.ranks * server.copies // server.nodes)
        self._fault(Code.GPU_NOT_EXPOSED, server, "gpus", message, advice, certain=False)
        return None if container.platform == "kubernetes" else replace(home, gpus=home.node.gpus)

    def _visible(self, engine: Engine, berth: Berth) -> tuple[Gpu, ...]:
        listed = engine.variable(VISIBLE)
        if listed is None or listed == "all":
            return berth.gpus
        return picked(berth.gpus, require_known(listed, VISIBLE, engine.locate(VISIBLE)).strip("\"'").split(","))

    def _uses_ray(self, server: Server, visible: int) -> bool:
        if server.executor or server.engine.get("data_parallel_backend"):
            return "ray" in (server.executor, server.engine.get("data_parallel_backend"))
        release = server.profile.release
        return server.ranks > 1 and (
            release < HAS_OWN_EXECUTOR_SINCE or (visible < server.ranks and release < STOPS_CHOOSING_RAY)
        )

    def _by_executor(
        self, server: Server, home: Berth, visible: tuple[Gpu, ...]
    ) -> list[tuple[Berth, tuple[Gpu, ...]]]:
        elsewhere = follows(server.engine) or "data_parallel_rank" in server.engine.options
        local = int(server.number("data_parallel_size_local", 1 if elsewhere else server.copies, most=1024))
        uses_ray = self._uses_ray(server, len(visible))
        wanted = server.ranks * (server.copies if uses_ray else local)
        groups, missing = [], wanted
        for berth, gpus in [
            (home, visible),
            *((peer, _ray_gpus(peer)) for peer in self._peers if uses_ray and visible),
        ]:
            groups += [(berth, gpus[:missing])] if gpus[:missing] else []
            missing -= len(gpus[:missing])
        if not missing:
            return groups
        if uses_ray and visible and self._joins_unseen_cluster(server):
            self._ledger.skip(
                f"{server.name}: its cards and their memory", "it joins a Ray cluster that is not in these files"
            )
        else:
            self._too_few(server, home, len(visible), wanted, wanted - missing if uses_ray else None)
        return []

    def _joins_unseen_cluster(self, server: Server) -> bool:
        container = self._home.container
        joins = "RAY_ADDRESS" in server.engine.env or (container.ray is not None and not container.ray.head)
        return joins and container.platform == "kubernetes" and not self._peers

    def _too_few(self, server: Server, home: Berth, visible: int, wanted: int, through_ray: int | None) -> None:
        container, term = home.container, server.engine.term
        hidden = visible < len(home.gpus)
        if not (self._ledger.described or hidden or container.gpus is not None):
            return
        if hidden:
            cause = f"{VISIBLE} leaves it {visible} of the {counted(len(home.gpus), 'card')} there, which count from 0."
            fixes = [f"list {counted(wanted, 'card')} in {VISIBLE}, or leave it out"]
        elif len(home.gpus) < len(home.node.gpus) or container.platform == "kubernetes":
            cause = f"Its container is given {counted(visible, 'card')}."
            fixes = [advice_for(container, "gpus", wanted) if wanted <= len(home.node.gpus) else ""]
        else:
            cause, fixes = f"{home.node.name} has {counted(visible, 'card')}.", []
        if through_ray is not None:
            cause += f" Ray has {through_ray} in all, and vLLM waits for the rest without end."
        elif visible and visible + sum(len(peer.gpus) for peer in self._peers) >= wanted and self._ledger.described:
            cause += f" vLLM {server.profile.version} looks no further than this node unless it is told to."
            fixes.append(
                f"to use other nodes, set {term('distributed_executor_backend')} to ray, or use {term('nnodes')}"
            )
        if container.platform == "kubernetes" and container.ray:
            fixes.append(
                f"make the group larger: {counted(-(-wanted // max(visible, 1)), 'pod')} of this size, the leader included"
            )
        sizes = [
            name
            for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
            if name in server.engine.options
        ]
        if visible and sizes:
            fixes.append(f"lower {' x '.join(map(term, sizes))} to {through_ray or visible}")
        blind = not visible and bool(home.node.gpus)
        message = f"{server.name} needs {counted(wanted, 'GPU')} and finds {through_ray or visible}\n{cause}"
        setting = VISIBLE if hidden else next(iter(sizes), "gpus")
        self._fault(Code.GPU_NOT_EXPOSED if blind else Code.TOO_FEW_GPUS, server, setting, message, *fixes)

    def _across_nodes(self, server: Server, home: Berth) -> list[tuple[Berth, tuple[Gpu, ...]]]:
        nodes, term = server.nodes, server.engine.term("nnodes")
        each, spare = divmod(server.ranks * server.copies, nodes)
        berths = [home, *self._peers][:nodes]
        if server.profile.release < HAS_NNODES_SINCE:
            message = f"vLLM {server.profile.version} has no {term}"
            self._fault(Code.ENGINE_LACKS_FEATURE, server, "nnodes", message, "use vLLM 0.12 or later, or Ray")
        elif spare:
            message = f"{server.name} has {counted(server.ranks * server.copies, 'rank')}, which {nodes} nodes cannot share evenly"
            self._fault(Code.INVALID_INPUT, server, "nnodes", message, f"set {term} to a divisor of the ranks")
        elif len(berths) < nodes:
            unit = "pod" if home.container.platform == "kubernetes" else "node"
            message = f"{server.name} waits for {nodes} nodes, and has {counted(len(berths), unit)} with GPUs"
            self._fault(
                Code.TOO_FEW_GPUS,
                server,
                "nnodes",
                message,
                f"start {nodes} {unit}s, the leader included, or lower {term}",
            )
        else:
            return list(self._node_by_node(server, berths, each))
        return []

    def _node_by_node(
        self, server: Server, berths: Sequence[Berth], each: int
    ) -> Iterator[tuple[Berth, tuple[Gpu, ...]]]:
        seen = [self._visible(next(iter(berth.container.engines), server.engine), berth) for berth in berths]
        short = next((at for at, gpus in enumerate(seen) if len(gpus) < each), None)
        if short is None:
            yield from ((berth, gpus[:each]) for berth, gpus in zip(berths, seen, strict=True))
        else:
            _Seating(self._ledger, berths[short], (), self._stays)._too_few(
                server, berths[short], len(seen[short]), each, None
            )


def _named(gpus: int | tuple[str, ...] | None) -> tuple[str, ...]:
    return gpus if isinstance(gpus, tuple) else ()


def _ray_gpus(berth: Berth) -> tuple[Gpu, ...]:
    start = berth.container.ray
    return berth.gpus[: int(start.resources.get("GPU", len(berth.gpus)))] if start else berth.gpus
