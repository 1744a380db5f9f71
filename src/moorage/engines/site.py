"""What the plan cannot know about where an engine runs, and the command that results."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moorage.spec.cluster import Gpu


@dataclass(frozen=True)
class Group:
    """How the nodes of one replica find each other. Values are text, so that an export can put variables there."""

    nodes: int
    node_rank: str
    leader_address: str
    leader_port: str
    headless: bool


@dataclass(frozen=True)
class Site:
    program: str
    """The `vllm` command, or the Python that runs the built-in engine."""
    model: str
    host: str
    port: int
    tokenizer: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    """The file that holds it."""
    gpus: tuple[Gpu, ...] = ()
    """This node's cards, in the order of their ranks; none on a CPU."""
    group: Group | None = None
    key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)


def card_variables(gpus: tuple[Gpu, ...], *, by_uuid: bool) -> dict[str, str]:
    """Indexes are NVML's, which counts in bus order; left to itself, CUDA counts the fastest card first."""
    names = (gpu.uuid if by_uuid and gpu.uuid else str(gpu.index) for gpu in gpus)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(names)}
