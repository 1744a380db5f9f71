"""What a node's facts mean for serving. Pure."""

from collections.abc import Iterator, Mapping, Sequence

from moorage.spec.checkup import NodeFacts
from moorage.spec.findings import Code, Finding, Fix, Severity
from moorage.spec.units import GIB, format_size

LEAST_SHM_BYTES = GIB
LEAST_DISK_BYTES = 5 * GIB


def diagnose(nodes: Sequence[NodeFacts]) -> Iterator[Finding]:
    # A head with no cards runs no engine when other nodes have some.
    workers = [node for node in nodes if node.visible_gpus] or nodes
    for node in nodes:
        yield from _cards(node)
        if node.cannot_reach:
            message = f"{node.name} cannot connect to {', '.join(node.cannot_reach)}"
            yield _finding(Code.NODES_CANNOT_CONNECT, message, "open all TCP ports between the nodes", Severity.ERROR)
    for node in workers:
        yield from _resources(node)
    yield from engine_findings({node.name: node.engines for node in workers})


def engine_findings(engines: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    """From the engines of each node that could run replicas."""
    install = 'install vLLM and put it on PATH or in engines.vllm.command; or pip install ".[builtin]" in the checkout'
    if bare := [name for name, installed in engines.items() if not installed]:
        severity = Severity.ERROR if len(bare) == len(engines) else Severity.WARNING
        yield _finding(Code.ENGINE_MISSING, f"no engine is installed on {', '.join(bare)}", install, severity)
    releases = {name: installed.get("vllm", "none") for name, installed in engines.items() if installed}
    if len(set(releases.values())) > 1:
        listed = ", ".join(f"{name} has {release}" for name, release in releases.items())
        message = f"the nodes differ in vLLM: {listed}\nA replica runs only on nodes that have the same release."
        code = Code.ENGINE_MISSING if "none" in releases.values() else Code.NODE_MISMATCH
        yield _finding(code, message, "install one release on every node")


def _cards(node: NodeFacts) -> Iterator[Finding]:
    if node.driver_problem:
        message = f"the NVIDIA driver of {node.name} does not work: {node.driver_problem}"
        yield _finding(Code.DRIVER_MISMATCH, message, "see what nvidia-smi says; after a driver update, reboot")
    elif node.pci_gpus and not node.nvml_gpus:
        message = f"{node.name} has {node.pci_gpus} NVIDIA cards on its bus, and no driver shows them"
        yield _finding(Code.GPU_NOT_EXPOSED, message, "in a container, pass --gpus all; otherwise install the driver")
    elif node.nvml_gpus and not node.visible_gpus:
        message = f"CUDA_VISIBLE_DEVICES hides all {len(node.nvml_gpus)} cards of {node.name}"
        yield _finding(Code.GPU_NOT_EXPOSED, message, "unset it, or list the cards by index or UUID")


def _resources(node: NodeFacts) -> Iterator[Finding]:
    if node.shm_bytes is not None and node.shm_bytes < LEAST_SHM_BYTES and len(node.visible_gpus) > 1:
        message = f"/dev/shm on {node.name} is {format_size(node.shm_bytes)}, too small for a replica of several ranks"
        yield _finding(Code.SHM_TOO_SMALL, message, "give the container --shm-size 8g, or a Memory emptyDir there")
    if node.disk_free_bytes < LEAST_DISK_BYTES:
        message = f"{node.cache_folder} on {node.name} has only {format_size(node.disk_free_bytes)} free for models"
        yield _finding(Code.DISK_FULL, message, "free some space, or point HF_HOME at a larger disk")


def _finding(code: Code, message: str, advice: str, severity: Severity = Severity.WARNING) -> Finding:
    return Finding(code, severity, message, fixes=(Fix(advice),))
