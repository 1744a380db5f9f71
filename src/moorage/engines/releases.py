"""Which vLLM releases Moorage can start. It sizes for older ones too, since others' deployments use them."""

import re
from collections.abc import Iterable

from moorage.spec.config import Config
from moorage.spec.findings import Code, Finding, error
from moorage.spec.plan import Replica

OLDEST = (0, 10, 2)
"""The first release with every option that one node needs."""
OLDEST_ACROSS_NODES = (0, 12)
OLDEST_ON_CPU = (0, 12)
READS_UUIDS = (0, 25)
"""Earlier releases call int() on each entry of CUDA_VISIBLE_DEVICES."""


def release_of(replica: Replica) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", replica.engine_version.partition("+")[0])[:3]))


def too_old(config: Config, replicas: Iterable[Replica]) -> list[Finding]:
    findings = {}
    for replica in (replica for replica in replicas if replica.engine == "vllm"):
        for what, oldest in _needs(replica):
            if release_of(replica) < oldest:
                name, needed = replica.model, ".".join(map(str, oldest))
                message = f"{name} cannot run on vLLM {replica.engine_version}\n{what} needs {needed} or later."
                where = config.locate("models", name)
                findings[name] = error(Code.ENGINE_LACKS_FEATURE, message, "upgrade vLLM", model=name, location=where)
    return list(findings.values())


def _needs(replica: Replica) -> Iterable[tuple[str, tuple[int, ...]]]:
    yield "The command that Moorage writes", OLDEST
    if len({rank.node for rank in replica.ranks}) > 1:
        yield "Spanning nodes without Ray's executor", OLDEST_ACROSS_NODES
    if replica.ranks[0].gpu is None:
        yield "Running on a CPU", OLDEST_ON_CPU
