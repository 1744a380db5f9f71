"""How quantized matrices are stored, and the names that their methods go by."""

from dataclasses import dataclass
from math import ceil


@dataclass(frozen=True)
class Packing:
    bits: int
    group: int | None = None
    """Columns that share a scale; None for a whole row."""
    group_rows: int | None = 1
    """Rows that share a scale; None for all of them."""
    scale_bytes: float = 2
    """For each group, its zero point included."""
    column_bytes: int = 0
    """For each column, where they are stored out of order."""
    floating: bool = False

    def bytes_for(self, rows: int, columns: int) -> int:
        groups = ceil(rows / (self.group_rows or rows)) * ceil(columns / (self.group or columns))
        return rows * columns * self.bits // 8 + ceil(groups * self.scale_bytes) + columns * self.column_bytes


FP8_BY_TENSOR = Packing(8, group_rows=None, scale_bytes=4, floating=True)
FP8_BY_ROW = Packing(8, scale_bytes=4, floating=True)
FP8_BY_BLOCK = Packing(8, 128, 128, scale_bytes=4, floating=True)
INT8_BY_ROW = Packing(8, scale_bytes=4)
MXFP4 = Packing(4, 32, scale_bytes=1, floating=True)
MXFP8 = Packing(8, 32, scale_bytes=1, floating=True)
NVFP4 = Packing(4, 16, scale_bytes=1, floating=True)
NF4 = Packing(4, 64, scale_bytes=4)
NF4_NESTED = Packing(4, 64, scale_bytes=1 + 4 / 256)
"""Its scales are quantized in turn, in groups of 256."""

WHILE_LOADING = {
    "fp8": FP8_BY_TENSOR,
    "fp8_per_tensor": FP8_BY_TENSOR,
    "fp8_per_channel": FP8_BY_ROW,
    "fp8_per_block": FP8_BY_BLOCK,
    "mxfp8": MXFP8,
    "bitsandbytes": NF4,
    "experts_int8": INT8_BY_ROW,
    "int8_per_channel_weight_only": INT8_BY_ROW,
}
"""Methods that vLLM can apply to a checkpoint that is not quantized."""

EXPERTS_ONLY = frozenset({"mxfp4", "experts_int8", "int8_per_channel_weight_only"})

_KERNEL_NAMES = {
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
    "modelopt_mxfp8": "modelopt",
    "modelopt_mixed": "modelopt",
    "compressed_tensors": "compressed-tensors",
}


def method_of(name: str) -> str:
    """vLLM's flag may name a kernel, such as `awq_marlin`; this is the stored format that the kernel reads."""
    return _KERNEL_NAMES.get(name, name)
