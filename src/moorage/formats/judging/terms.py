"""Findings in the words of the tool that a deployment was written for."""

import re
from dataclasses import replace

from moorage.formats.form import Container, Engine
from moorage.formats.judging.server import SAME_NAME
from moorage.spec.findings import Code, Finding, Fix, Location, Severity

_KEYS = "|".join(name for name in SAME_NAME if name not in ("model", "revision"))
_SETTING = re.compile(rf"\b(?:(?<=set )|(?<=leave )|(?=\w+_))({_KEYS})\b(: true|:)?")
_OURS_ALONE = re.compile(r",? (or|and) set engine: \w+")

_ADVICE = {
    "gpus": {
        "docker": "give the container its cards: --gpus {amount}",
        "compose": "reserve its cards under deploy.resources.reservations.devices: "
        "[{{driver: nvidia, count: {amount}, capabilities: [gpu]}}]",
        "kubernetes": "set resources.limits to nvidia.com/gpu: {amount}",
    },
    "shm": {
        "docker": "add --ipc=host, or --shm-size={amount}g",
        "compose": "add ipc: host, or shm_size: {amount}gb",
        "kubernetes": "mount a volume at /dev/shm: emptyDir: {{medium: Memory, sizeLimit: {amount}Gi}}",
    },
    "memory": {
        "docker": "raise it to --memory={amount}g, or leave it out",
        "compose": "raise the memory limit to {amount}gb, or leave it out",
        "kubernetes": "raise resources.limits.memory to {amount}Gi",
    },
}


def fault(
    code: Code, model: str | None, location: Location, message: str, *fixes: str, certain: bool = True
) -> Finding:
    severity = Severity.ERROR if certain else Severity.WARNING
    return Finding(code, severity, message, model, location, tuple(Fix(fix) for fix in fixes if fix))


def advice_for(container: Container, setting: str, amount: int) -> str:
    return _ADVICE[setting].get(container.platform, "").format(amount=amount)


def translated(finding: Finding, engine: Engine) -> Finding:
    """A finding of the planner's rules, which speak of the keys of moorage.yaml."""

    def spell(match: re.Match[str]) -> str:
        return engine.term(match[1]) + ("" if engine.prefix == "--" else match[2] or "")

    headline, _, detail = finding.message.partition("\n")
    before, name, after = headline.partition(engine.name)
    message = f"{before}{name}{_SETTING.sub(spell, after)}\n{detail}".strip()
    advice = (_OURS_ALONE.sub("", fix.summary) for fix in finding.fixes if "extra_memory" not in fix.summary)
    key = finding.location.path or "model"
    location = engine.locate(key if key in engine.options else "model")
    return replace(
        finding, message=message, location=location, fixes=tuple(Fix(_SETTING.sub(spell, each)) for each in advice)
    )


def counted(amount: float, noun: str) -> str:
    return f"{amount:g} {noun}{'' if amount == 1 else 's'}"
