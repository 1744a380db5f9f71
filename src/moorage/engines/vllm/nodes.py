"""Whether a node's driver and GPUs let vLLM start at all."""

from moorage.engines.vllm.releases import LAST_BUILT_FOR, Profile, first_with
from moorage.spec.cluster import Node, Obstacle
from moorage.spec.findings import Code, Finding, Fix, Severity

LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
"""The driver that runs every build of a major version of CUDA."""


def node_finding(node: Node, profile: Profile, built_for: int | None) -> Finding | None:
    """`built_for` is the major version of CUDA that the installed packages name."""
    if not node.gpus:
        return None
    return _driver_too_old(node, profile, built_for) or _lost_gpu(node) or _shifted_indexes(node, profile)


def _driver_too_old(node: Node, profile: Profile, built_for: int | None) -> Finding | None:
    needed = built_for or profile.cuda
    offered = _major(node.cuda) or _cuda_of(node.driver)
    if offered is None or offered >= needed:
        return None
    assumed = []
    if not built_for:
        assumed.append("that it is the release's default build")
    if not node.cuda:
        assumed.append("that it loads no forward-compatibility package")
    message = (
        f"the driver of {node.name} {'may be' if assumed else 'is'} too old for vLLM {profile.version}\n"
        f"That vLLM is built for CUDA {needed}, and driver {node.driver} offers CUDA {node.cuda or offered}."
    )
    if assumed:
        message += f" This assumes {' and '.join(assumed)}."
    newer = f"{LEAST_DRIVER[needed]} or later" if needed in LEAST_DRIVER else f"one for CUDA {needed}"
    fixes = [f"update the driver to {newer}"]
    if last := LAST_BUILT_FOR.get(offered):
        fixes.append(f"install a build of vLLM for CUDA {offered}; the last is of release {last}")
    fixes.append("on data-centre GPUs, install NVIDIA's cuda-compat package and set VLLM_ENABLE_CUDA_COMPATIBILITY=1")
    severity = Severity.WARNING if assumed else Severity.ERROR
    return Finding(Code.GPU_UNSUPPORTED, severity, message, fixes=tuple(map(Fix, fixes)))


def _major(version: str | None) -> int | None:
    major = (version or "").partition(".")[0]
    return int(major) if major.isdecimal() else None


def _cuda_of(driver: str | None) -> int | None:
    """None for a driver of the newest CUDA that we know, as it may offer a later one."""
    branch = _major(driver)
    return next((cuda - 1 for cuda, least in LEAST_DRIVER.items() if branch and branch < least), None)


def _lost_gpu(node: Node) -> Finding | None:
    lost = next((gpu for gpu in node.unusable_gpus if gpu.obstacle is Obstacle.UNREADABLE), None)
    if lost is None:
        return None
    message = (
        f"vLLM may not start on {node.name} while GPU {lost.index} does not answer\n"
        "It asks NVML for the name of every GPU, even of one that it is not given."
    )
    fixes = Fix("reset that GPU, or reboot"), Fix("run Moorage in a container that is given only the other GPUs")
    return Finding(Code.GPU_UNSUPPORTED, Severity.WARNING, message, fixes=fixes)


def _shifted_indexes(node: Node, profile: Profile) -> Finding | None:
    """CUDA counts a GPU in MIG mode otherwise than NVML does, so the indexes after it may name other GPUs."""
    last = max(gpu.index for gpu in node.gpus)
    split = next((gpu for gpu in node.unusable_gpus if gpu.obstacle is Obstacle.MIG and gpu.index < last), None)
    if split is None or profile.reads_uuids:
        return None
    message = (
        f"vLLM {profile.version} may start on the wrong GPU of {node.name}\n"
        f"It takes GPUs by index only, and CUDA may number them otherwise while GPU {split.index} is in MIG mode."
    )
    fixes = (Fix(f"install vLLM {first_with('reads_uuids')} or later, which takes UUIDs"),)
    return Finding(Code.GPU_UNSUPPORTED, Severity.WARNING, message, fixes=fixes)
