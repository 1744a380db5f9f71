"""What `moorage doctor` prints."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from moorage.spec.checkup import Checkup, NodeFacts
from moorage.spec.cluster import Gpu
from moorage.spec.units import format_size
from moorage.views.findings import findings_view, printable


def checkup_view(checkup: Checkup) -> RenderableType:
    nodes = [part for node in checkup.nodes for part in (_node_view(node, len(checkup.nodes) > 1), Text())]
    if checkup.findings:
        return Group(*nodes, findings_view(checkup.findings))
    return Group(
        *nodes, Text("Nothing is missing." if nodes else "This log shows no error that Moorage knows.", "bold")
    )


def _node_view(node: NodeFacts, has_peers: bool) -> RenderableType:
    counts = {
        "on the bus": node.pci_gpus,
        "in /dev": node.device_files,
        "in NVML": len(node.nvml_gpus),
        "visible to CUDA": len(node.visible_gpus),
        "in Ray": node.ray_gpus,
    }
    rows = {
        "driver": node.driver or node.driver_problem or "none, so models run on the CPU",
        "cards": ", ".join(f"{count} {where}" for where, count in counts.items() if count is not None),
        **{f"  {gpu.index}": _card_text(gpu) for gpu in node.nvml_gpus},
        "RAM": f"{format_size(node.memory_bytes)} free",
        "/dev/shm": "none" if node.shm_bytes is None else format_size(node.shm_bytes),
        "disk": f"{format_size(node.disk_free_bytes)} free at {node.cache_folder}",
        "engines": ", ".join(f"{name} {version}" for name, version in node.engines.items()) or "none",
    }
    if has_peers:
        rows["network"] = f"cannot reach {', '.join(node.cannot_reach)}" if node.cannot_reach else "reaches every node"
    table = Table.grid(padding=(0, 2))
    for label, value in rows.items():
        table.add_row(Text(f"  {label}", "dim"), Text(printable(value)))
    return Group(Text(printable(node.name), "bold"), table)


def _card_text(gpu: Gpu) -> str:
    return f"{gpu.card.name}, {format_size(gpu.card.total_bytes)}, {format_size(gpu.used_bytes)} in use"
