import json

import pytest
from support.cards import A100, H100, RTX_3070
from support.serving import codes, moorage

from moorage.runtime.hardware import cgroup_room, visible_gpus
from moorage.spec.catalogue import find_card
from moorage.spec.cluster import Gpu
from moorage.spec.units import GIB, MIB


def doctor(env):
    return json.loads(moorage("doctor", "--json", env=env).stdout)


def test_nvml_gives_each_cards_name_size_and_use(fake_cards):
    unknown = ("NVIDIA Z9", 1024, 24, 13, 1)
    [node] = doctor({**fake_cards(H100, A100, unknown, used_mib=[0, 900]), "CUDA_VISIBLE_DEVICES": "2,1"})["nodes"]
    cards = [(*gpu["card"].values(), gpu["used_bytes"]) for gpu in node["nvml_gpus"]]
    assert cards == [
        ("H100", 81090 * MIB, 9.0, 0),
        ("A100-80GB", 81152 * MIB, 8.0, 900 * MIB),
        ("NVIDIA Z9", 1000 * MIB, 13.1, 0),
    ]
    assert (node["visible_gpus"], node["driver"]) == ([1, 2], "580.65")


def test_a_broken_driver_and_hidden_cards_are_named(fake_cards):
    assert "driver-mismatch" in codes(doctor({**fake_cards(), "FAKE_CARDS": "mismatch"}))
    assert "gpu-not-exposed" in codes(doctor({**fake_cards(RTX_3070), "CUDA_VISIBLE_DEVICES": ""}))


@pytest.mark.parametrize(
    ("variable", "visible"),
    [(None, [0, 1, 2]), ("", []), ("-1", []), ("2, 0", [0, 2]), ("1,7,0", [1]), ("GPU-b", [2]), ("GPU-a", [])],
)
def test_cuda_visible_devices_reads_as_cuda_reads_it(variable, visible):
    gpus = [Gpu(index, find_card("L4"), uuid=uuid) for index, uuid in enumerate(["GPU-a1", "GPU-a2", "GPU-b3"])]
    assert [gpu.index for gpu in visible_gpus(gpus, variable)] == visible


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_a_cgroup_v2_limit_counts_and_its_page_cache_does_not(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": 5 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\ninactive_file {3 * GIB}\nactive_file {GIB}",
    }
    assert list(cgroup_room(tree(tmp_path, files))) == [7 * GIB]


def test_a_cgroup_v1_limit_is_found_at_the_root_of_a_container(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 0",
    }
    assert list(cgroup_room(tree(tmp_path, files))) == [3 * GIB]
