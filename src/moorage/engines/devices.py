"""How an engine's process is shown its GPUs."""

from moorage.spec.cluster import Gpu


def gpu_variables(gpus: tuple[Gpu, ...], *, by_uuid: bool) -> dict[str, str]:
    """Indexes are NVML's, which counts in bus order; left to itself, CUDA counts the fastest GPU first."""
    names = (gpu.uuid if by_uuid and gpu.uuid else str(gpu.index) for gpu in gpus)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(names)}
