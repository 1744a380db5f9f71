"""What this machine has: cards from NVML, RAM within a container's limit, and installed engines."""

import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from moorage.runtime.installed import installed_engines
from moorage.spec.catalogue import find_card
from moorage.spec.cluster import Cluster, Gpu, Node
from moorage.spec.config import Config
from moorage.spec.findings import Code, Finding, Fix, Severity

__all__ = ["detect_cluster", "detect_node", "installed_engines"]


def detect_cluster(config: Config) -> Cluster:
    return Cluster((detect_node(config, os.environ.get("CUDA_VISIBLE_DEVICES")),))


def detect_node(config: Config, cuda_visible_devices: str | None) -> Node:
    return Node(
        name=socket.gethostname(),
        gpus=visible_gpus(read_gpus().gpus, cuda_visible_devices),
        cpus=usable_cpus(),
        memory_bytes=usable_ram(),
        engines=installed_engines(config),
    )


def usable_ram() -> int:
    return min([psutil.virtual_memory().available, *cgroup_room()])


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class GpuSurvey:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    problem: str | None = None
    """Why NVML gave no answer, unless it is simply not installed."""


def read_gpus() -> GpuSurvey:
    """Every card that the driver shows, whatever `CUDA_VISIBLE_DEVICES` says."""
    try:
        pynvml.nvmlInit()
        try:
            gpus = tuple(_read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount()))
            return GpuSurvey(gpus, pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as cause:
        return GpuSurvey(problem=None if cause.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(cause))


def driver_findings(survey: GpuSurvey) -> Iterator[Finding]:
    if survey.problem:
        message = f"the NVIDIA driver is installed and does not work, so no card can be used: {survey.problem}"
        advice = Fix("see what nvidia-smi says; after a driver update, reboot")
        yield Finding(Code.GPU_NOT_EXPOSED, Severity.WARNING, message, fixes=(advice,))


def _read_gpu(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    card = find_card(
        pynvml.nvmlDeviceGetName(handle),
        total_bytes=memory.total - memory.reserved,
        compute_capability=float(f"{major}.{minor}"),
    )
    return Gpu(index, card, card.total_bytes - memory.free, pynvml.nvmlDeviceGetUUID(handle))


def visible_gpus(gpus: Sequence[Gpu], cuda_visible_devices: str | None) -> tuple[Gpu, ...]:
    """As CUDA reads the variable: indexes or the start of UUIDs, up to the first entry that names no card."""
    if cuda_visible_devices is None:
        return tuple(gpus)
    visible = set()
    for entry in cuda_visible_devices.split(","):
        named = [gpu for gpu in gpus if is_named(gpu, entry.strip())]
        if len(named) != 1:
            break
        visible.add(named[0])
    return tuple(gpu for gpu in gpus if gpu in visible)


def is_named(gpu: Gpu, name: str) -> bool:
    return name == str(gpu.index) or (name.startswith("GPU-") and (gpu.uuid or "").startswith(name))


_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def cgroup_room(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each memory limit above this process, in cgroups v2 or v1."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, reclaimable = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                page_cache = sum(int(stats.get(name, 0)) for name in reclaimable)
                yield max(int(limit) - int((folder / usage_file).read_text()) + page_cache, 0)
