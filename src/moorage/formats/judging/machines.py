"""Scripts and Compose files, which do not say which machine they are for."""

from collections.abc import Sequence
from dataclasses import replace

from moorage.formats.form import Container, Engine
from moorage.formats.judging.containers import picked, seat_group
from moorage.formats.judging.ledger import Berth, Ledger
from moorage.formats.judging.memory import memory_findings
from moorage.formats.judging.server import follows
from moorage.formats.judging.terms import advice_for, counted, fault
from moorage.spec.cluster import Gpu, Node
from moorage.spec.findings import Code, Severity

MAX_NODES_TRIED = 8
DEFAULT_PORT = "8000"


def seat_machine(ledger: Ledger, containers: Sequence[Container]) -> None:
    """On the node that suits it best, since whoever wrote it will run it there."""
    in_use = {slot.node for run in ledger.runs for slot in run.slots}
    ranked = sorted(
        ledger.cluster.nodes,
        key=lambda node: (not node.gpus, node.name in in_use, -sum(gpu.card.total_bytes for gpu in node.gpus)),
    )
    kinds: dict[object, Node] = {}
    for node in ranked:
        kinds.setdefault((node.gpus, node.memory_bytes, node.name in in_use), node)
    candidates = [node for node in kinds.values() if node.gpus][: MAX_NODES_TRIED if ledger.described else 1] or ranked[
        :1
    ]
    best = (
        min(candidates, key=lambda node: _faults(ledger.trial(), containers, node)) if candidates[1:] else candidates[0]
    )
    _seat_on(ledger, containers, best)


def _faults(trial: Ledger, containers: Sequence[Container], node: Node) -> tuple[bool, bool]:
    before = len(trial.findings) + len(list(memory_findings(trial.runs, with_fixes=False)))
    errors = sum(
        each.severity is Severity.ERROR for each in (*trial.findings, *memory_findings(trial.runs, with_fixes=False))
    )
    _seat_on(trial, containers, node)
    after = [*trial.findings, *memory_findings(trial.runs, with_fixes=False)]
    return sum(each.severity is Severity.ERROR for each in after) > errors, len(after) > before


def _seat_on(ledger: Ledger, containers: Sequence[Container], node: Node) -> None:
    engines = [engine for container in containers for engine in container.engines]
    led = any(not follows(engine) for engine in engines)
    elsewhere = [each for each in ledger.cluster.nodes if each is not node and each.gpus]
    for container in containers:
        for engine in container.engines:
            if led and follows(engine):
                continue
            alone = replace(container, engines=(engine,))
            if berth := _berth(ledger, alone, node):
                # The other nodes are taken to run the same container, joined by Ray or by --nnodes.
                peers = [Berth(replace(alone, engines=(), ray=None), each, _given(alone, each)) for each in elsewhere]
                seat_group(ledger, [berth], peers, stays=not is_replaced(engine, engines))


def is_replaced(engine: Engine, engines: Sequence[Engine]) -> bool:
    """Commands that each hold the terminal and the same port are alternatives, not neighbours."""
    return engine.foreground and any(each is not engine and _port(each) == _port(engine) for each in engines)


def _port(engine: Engine) -> str:
    return str(engine.get("published_port") or engine.get("port", DEFAULT_PORT))


def _given(container: Container, node: Node) -> tuple[Gpu, ...]:
    """Docker counts from the first card for every container, so two that each ask for one get the same."""
    return picked(node.gpus, container.gpus) if isinstance(container.gpus, tuple) else node.gpus[: container.gpus]


def _berth(ledger: Ledger, container: Container, node: Node) -> Berth | None:
    gpus = _given(container, node)
    asked = len(set(container.gpus)) if isinstance(container.gpus, tuple) else container.gpus or 0
    if len(gpus) >= asked:
        return Berth(container, node, tuple(sorted(gpus, key=lambda gpu: gpu.index)))
    name = container.engines[0].name
    which = f"cards {', '.join(container.gpus)}" if isinstance(container.gpus, tuple) else counted(asked, "card")
    has = (
        f"{node.name} has {counted(len(node.gpus), 'card')}, counted from 0"
        if ledger.described
        else "that names no cards"
    )
    message = f"the container of {name} asks for {which}, and {has}\nDocker does not start it."
    advice = advice_for(container, "gpus", len(node.gpus)) if node.gpus and ledger.described else ""
    ledger.findings.append(fault(Code.TOO_FEW_GPUS, name, container.locate("gpus"), message, advice))
    return None
