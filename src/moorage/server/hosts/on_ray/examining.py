"""What `doctor` learns from each node of a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from moorage.server.hosts.on_ray.calls import answers
from moorage.server.hosts.on_ray.members import Member, why_silent
from moorage.spec.checkup import NodeFacts
from moorage.spec.config import Config
from moorage.spec.findings import CannotRunError, Code, error

EXAMINE_SECONDS = 90


def examine_all(members: Sequence[Member], config: Config) -> list[NodeFacts]:
    def ask_each(call: Callable[[Member], Any]) -> dict[Member, Any]:
        said = {}
        for member, answer in answers({member: call(member) for member in members}, EXAMINE_SECONDS):
            if isinstance(answer, Exception):
                message = f"{member.name} stopped answering: {why_silent(answer)}"
                raise CannotRunError(error(Code.NODE_LOST, message)) from answer
            said[member] = answer
        return said

    def peers_of(member: Member) -> dict[str, tuple[str, int]]:
        return {peer.name: (peer.address, port) for peer, port in ports.items() if peer is not member}

    ports = ask_each(lambda member: member.agent.listen.remote())
    cannot_reach = ask_each(lambda member: member.agent.unreachable.remote(peers_of(member)))
    return [
        replace(facts, name=member.name, ray_gpus=member.gpu_count, cannot_reach=cannot_reach[member])
        for member, facts in ask_each(lambda member: member.agent.examine.remote(config)).items()
    ]
