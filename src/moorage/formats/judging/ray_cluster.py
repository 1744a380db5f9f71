"""The nodes that Ray would see, and why it leaves a request pending."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from moorage.formats.form import Container
from moorage.formats.judging.bundles import RayNode, ray_node, reserve
from moorage.formats.judging.claims import Claim, Group
from moorage.formats.judging.ledger import Berth, Ledger
from moorage.formats.judging.terms import counted, fault
from moorage.spec.catalogue import matches
from moorage.spec.cluster import Card
from moorage.spec.findings import Code, Finding, Location

AMPLE = 2.0**60
CARD_RESOURCE = "accelerator_type:"
_SIZED = re.compile(r"-\d+GB?$", re.I)


def whole_nodes(ledger: Ledger) -> list[Berth]:
    machine = Container("host", "the machine", Location())
    return [Berth(machine, node, node.gpus) for node in ledger.cluster.nodes]


def ray_nodes(ledger: Ledger, berths: Sequence[Berth], asked: Collection[str]) -> list[RayNode]:
    """What a cluster file leaves out is not checked, so there is plenty of it."""
    nodes = []
    for berth in berths:
        node, start = berth.node, berth.container.ray
        declared = start.resources if start else node.resources
        amounts = {name: AMPLE for name in asked if declared is None and not name.startswith(CARD_RESOURCE)}
        amounts |= {"CPU": node.cpus or AMPLE, "memory": node.memory_bytes or AMPLE}
        for name in (each for each in asked if each.startswith(CARD_RESOURCE) and berth.gpus):
            if not ledger.described or _is_called(
                berth.gpus[0].card, name.removeprefix(CARD_RESOURCE), declared is None
            ):
                amounts[name] = 1 if ledger.described else AMPLE
        amounts |= declared or {}
        nodes.append(ray_node(min(len(berth.gpus), int(amounts.pop("GPU", AMPLE))), amounts))
    return nodes


def _is_called(card: Card, kind: str, may_be_declared: bool) -> bool:
    """Ray names a card by its family alone, so `A100-80G` is there only where someone declared it."""
    return matches(card, kind) and (may_be_declared or not _SIZED.search(kind))


def resources_of(claims: Iterable[Claim]) -> set[str]:
    return {
        name
        for claim in claims
        for group in claim.groups
        for bundle in group.bundles
        for name, amount in bundle.items()
        if amount
    }


def why_pending(
    claim: Claim, group: Group, nodes: Sequence[RayNode], empty: Sequence[RayNode], claims: Sequence[Claim]
) -> Finding:
    application, cards = claim.application, sum(len(node.cards) for node in empty)
    name, pending = application.name, "Ray raises nothing, and the replica stays pending."
    others = sorted(resources_of([replace(claim, groups=(group,))]) - {"GPU"})
    if missing := next((each for each in others if not any(node.resources.get(each) for node in empty)), None):
        advice = f"declare it on the nodes that should run it: ray start --resources='{{\"{missing}\": 1}}'"
        own = (
            "Ray declares only accelerator_type:FAMILY by itself, such as accelerator_type:A100. "
            * missing.startswith("accelerator")
        )
        message = f"{name} asks for the resource {missing}, which no node has\n{own}{pending}"
        return fault(Code.RESOURCE_MISSING, name, application.locate(missing), message, advice, "or stop asking for it")
    if short := next(
        (
            each
            for each in others
            if not each.startswith(CARD_RESOURCE) and reserve(nodes, _without(group, each), group.strategy)
        ),
        None,
    ):
        amount = sum(bundle.get(short, 0) for bundle in group.bundles)
        message = f"a replica of {name} asks for {amount:g} {short}, more than is left where it could run\n{pending}"
        return fault(
            Code.RESOURCE_MISSING, name, application.locate(short), message, f"ask for less {short}, or add some"
        )
    amounts = [bundle.get("GPU", 0) for bundle in group.bundles]
    loosely = reserve(nodes, group.bundles, "PACK") if group.strategy.startswith("STRICT") else None
    if loosely or (max(len(node.cards) for node in empty) < max(amounts) <= cards):
        how = f"its strategy is {group.strategy}" if loosely else "an actor or a bundle is on one node"
        message = f"no {'set of nodes' if group.strategy == 'STRICT_SPREAD' else 'node'} has room for a replica of {name}\nIt asks for {counted(sum(amounts), 'GPU')}, and {how}. {pending}"
        advice = "use the strategy PACK, which lets a group span nodes" if loosely else "ask for one GPU in each bundle"
        return fault(
            Code.GROUP_EXCEEDS_NODE, name, application.locate("bundles"), message, advice, "or use larger nodes"
        )
    total = sum(each.gpus * max(each.application.replicas, each is claim) for each in claims)
    packing = " It cannot put the remainders of several cards together, or use a card that was not selected." * (
        total <= cards
    )
    message = f"Ray has no room for a replica of {name}, which asks for {counted(claim.gpus, 'GPU')}\nAll replicas ask for {total:g}, and Ray has {cards}.{packing} {pending}"
    where = application.locate("replicas" if application.replicas > 1 else "bundles")
    return fault(Code.TOO_FEW_GPUS, name, where, message, "run fewer replicas or fewer ranks, or add cards")


def _without(group: Group, resource: str) -> list[dict[str, float]]:
    return [{name: amount for name, amount in bundle.items() if name != resource} for bundle in group.bundles]
