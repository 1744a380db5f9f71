"""Files in each released format must open, whole, for ever."""

from pathlib import Path

from ruamel.yaml import YAML

from moorage import load_cluster, load_config
from moorage.spec.units import GIB, MIB, TIB

RELEASED = Path(__file__).with_name("released")


def test_a_version_1_config_keeps_every_value():
    path = RELEASED / "version-1.yaml"
    expected = YAML(typ="safe").load(path) | {"reserve": f"{512 * MIB}B"}
    chat = expected["models"]["chat"]
    chat |= {"max_model_len": 32768, "max_num_batched_tokens": 4000, "extra_memory": f"{2 * GIB}B"}
    chat["replicas"] |= {"up_after": 10, "down_after": 120}
    chat["timeouts"] = {"download": 3600, "start": 600, "stall": 45, "drain": 60, "queue": 20}
    assert load_config(path).model_dump(mode="json", exclude_unset=True) == expected


def test_a_version_1_cluster_keeps_every_value():
    big, _, mixed, cpu = load_cluster(RELEASED / "version-1-cluster.yaml").nodes
    assert (big.name, len(big.gpus), big.cpus, big.memory_bytes, big.resources) == ("big-0", 8, 96, TIB, {"ssd": 1})
    cards = [(gpu.card.name, gpu.card.compute_capability, gpu.used_bytes) for gpu in mixed.gpus]
    assert cards == [("RTX 3090", 8.6, 0), *[("Prototype", 8.6, 900 * MIB)] * 2]
    assert (cpu.name, cpu.gpus) == ("node-3", ())
