"""`doctor`: what this machine or a cluster shows and lacks; or the cause in an engine's log."""

import asyncio
from dataclasses import replace
from pathlib import Path

from moorage.app.hosting import open_host
from moorage.engines.causes import find_cause
from moorage.runtime.agent import Agent
from moorage.runtime.diagnosis import diagnose
from moorage.runtime.host import Host, NodeError
from moorage.spec.checkup import Checkup, NodeFacts
from moorage.spec.config import Config
from moorage.spec.findings import CannotRunError, Code, InputError, Location, error
from moorage.spec.units import MIB

MAX_LOG_BYTES = 16 * MIB
EXAMINE_SECONDS = 90


def check_nodes(config: Config | None, ray: str | None) -> Checkup:
    config = config or Config(models={})
    with open_host(ray, None, None, tell=lambda _: None) as host:
        names = [node.name for node in host.survey(config).nodes]
        try:
            nodes = asyncio.run(asyncio.wait_for(_examine(host, names, config), EXAMINE_SECONDS))
        except (NodeError, TimeoutError) as cause:
            raise CannotRunError(error(Code.NODE_LOST, f"a node stopped answering: {cause or 'in time'}")) from cause
        # On one machine the host has nothing to add to the diagnosis.
        findings = dict.fromkeys((*diagnose(nodes), *(host.findings if ray else ())))
        return Checkup(tuple(findings), tuple(nodes))


async def _examine(host: Host, names: list[str], config: Config) -> list[NodeFacts]:
    doors = {name: (host.address_of(name), await host.call(name, Agent.open_door)) for name in names}

    async def one(name: str) -> NodeFacts:
        facts = await host.call(name, Agent.examine, config)
        peers = {peer: door for peer, door in doors.items() if peer != name}
        cannot_reach = await host.call(name, Agent.knock, peers)
        return replace(facts, name=name, ray_gpus=host.gpus_counted_on(name), cannot_reach=cannot_reach)

    return await asyncio.gather(*map(one, names))


def explain_log(file: str) -> Checkup:
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_LOG_BYTES + 1)
    except OSError as cause:
        raise InputError(error(Code.FILE_UNREADABLE, f"cannot read {file}: {cause.strerror}")) from cause
    if len(content) > MAX_LOG_BYTES:
        message = f"{file} is larger than the limit of {MAX_LOG_BYTES // MIB} MiB"
        raise InputError(error(Code.LIMIT_EXCEEDED, message, "give the part from the last start on: tail -n 5000"))
    found = find_cause(content.decode("utf-8-sig", errors="replace").split("\n"))
    if found is None:
        return Checkup(())
    message = "\n".join(filter(None, (found.summary, found.quote)))
    return Checkup((error(found.code, message, *filter(None, [found.advice]), location=Location(file, found.line)),))
