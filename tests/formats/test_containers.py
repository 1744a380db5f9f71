"""Docker and Compose."""

import pytest
from formats.builders import IMAGE, SMALL, TINY, checked, engines, faults, refusal, write

pytestmark = pytest.mark.usefixtures("offline")

TWO_RANKS = f"--model {SMALL} -tp 2"


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("docker run --gpus all --ipc=host", set()),
        ("sudo docker container run --rm -itd --gpus=2 --ipc host -p8000:8000 -eA=1 --name llm", set()),
        ("docker run --gpus '\"device=1,3\"' --shm-size 8G", set()),
        ("docker run --gpus 'all,\"capabilities=compute,utility\"' --shm-size=1073741824", set()),
        ("docker run --runtime nvidia -v /dev/shm:/dev/shm", set()),
        ("docker run $DOCKER_ARGS --gpus all --ipc=host --privileged --env-file missing.env -e HF_TOKEN", set()),
        ("podman run --device nvidia.com/gpu=all --security-opt=label=disable --ipc=host", set()),
        ("nvidia-docker run --mount type=tmpfs,destination=/dev/shm", set()),
        ("docker run --gpus all", {"shm-too-small?"}),
        ("docker run --gpus all --shm-size 128m", {"shm-too-small?"}),
        ("docker run --ipc=host", {"gpu-not-exposed?"}),
        ("docker run --ipc=host -e NVIDIA_VISIBLE_DEVICES=all", {"gpu-not-exposed?"}),
        ("docker run --ipc=host --gpus device=0,1", {"gpu-not-exposed"}),
        ("docker run --ipc=host --gpus '\"device=2,3\"' -e CUDA_VISIBLE_DEVICES=2,3", {"gpu-not-exposed"}),
        ("docker run --ipc=host --gpus 1", {"too-few-gpus"}),
        ("docker run --ipc=host --gpus 8", {"too-few-gpus"}),
        ("docker run --ipc=host --gpus '\"device=3,4\"'", {"too-few-gpus"}),
        ("docker run --ipc=host --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=1", {"too-few-gpus"}),
        ("podman run --ipc=host --device nvidia.com/gpu=0", {"too-few-gpus"}),
        ("CUDA_VISIBLE_DEVICES=0 docker run --ipc=host --gpus all", set()),
        ("docker run --ipc=host --gpus all -m 4g", {"host-memory-too-small?"}),
        ("docker run --ipc=host --gpus all --memory=32g", set()),
    ],
)
def test_a_container_has_only_what_docker_gives_it(start, expected):
    assert faults(f"{start} {IMAGE} {TWO_RANKS}", "4 x H100") == expected


@pytest.mark.parametrize(
    "rest",
    [
        f"{IMAGE} org/m",
        f"{IMAGE} serve org/m",
        "$IMAGE --model org/m --max-model-len 9",
        "registry.example/team/llm:3 --model org/m -tp 1",
        "nvcr.io/nvidia/vllm:25.09-py3 vllm serve org/m",
        f"--entrypoint python3 {IMAGE} -m vllm.entrypoints.openai.api_server --model org/m",
        f"--entrypoint '' {IMAGE} vllm serve org/m",
        f"-e M=org/m --entrypoint=/bin/bash {IMAGE} -c 'pip install x && vllm serve $M'",
        "ghcr.io/bentoml/openllm start org/m --backend vllm",
    ],
)
def test_the_command_is_found_behind_any_entrypoint(rest):
    assert [engine.get("model") for engine in engines(f"docker run --gpus all {rest}")] == ["org/m"]


@pytest.mark.parametrize(
    "rest",
    [
        "ghcr.io/huggingface/text-generation-inference --model-id org/m --dtype float16",
        "lmsysorg/sglang python3 -m sglang.launch_server --model-path org/m --tp 2",
        f"--entrypoint bash {IMAGE}",
    ],
)
def test_another_engine_is_not_taken_for_vllm(rest):
    assert "found no model server" in refusal(f"docker run --gpus all {rest}").message


@pytest.mark.parametrize(
    ("image", "release"),
    [
        ("vllm/vllm-openai:v0.6.3.post1", "0.6.3"),
        ("localhost:5000/ray-vllm:0.10.2-cu128@sha256:ab", "0.10.2"),
        ("vllm/vllm-openai:nightly", None),
        ("nvcr.io/nvidia/vllm:25.09-py3", None),
        ("team/vllm-server:0.1.0", None),
    ],
)
def test_the_release_comes_from_the_images_tag(image, release):
    assert engines(f"docker run {image} --model org/m")[0].version == release


def test_the_flag_overrides_the_tag():
    script = f"docker run --gpus all vllm/vllm-openai:v0.6.3 --model {TINY}"
    assert faults(script, "T4") == {"dtype-unsupported", "model-unsupported"}
    assert faults(script, "T4", release="0.9.2") == set()


def test_two_containers_that_ask_for_one_card_get_the_same():
    def script(first, second):
        return "\n".join(f"docker run -d --gpus {gpus} {IMAGE} {TINY}" for gpus in (first, second))

    assert faults(script(1, 1), "2 x H100") == {"gpu-overcommitted"}
    assert faults(script("device=0", "device=1"), "2 x H100") == set()


def reserving(**request):
    return {"deploy": {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"], **request}]}}}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (reserving() | {"ipc": "host"}, set()),
        (reserving(count=2, driver="nvidia") | {"shm_size": "2gb"}, set()),
        (reserving(device_ids=["2", "3"]) | {"shm_size": 2**31}, set()),
        ({"gpus": "all", "volumes": [{"type": "tmpfs", "target": "/dev/shm"}]}, set()),
        ({"runtime": "nvidia", "ipc": "host", "environment": ["NVIDIA_VISIBLE_DEVICES=0,1", "HF_TOKEN"]}, set()),
        ({"devices": ["nvidia.com/gpu=all"], "ipc": "host"}, set()),
        (reserving(count="all"), {"shm-too-small?"}),
        (reserving(count=1) | {"ipc": "host"}, {"too-few-gpus"}),
        (reserving() | {"ipc": "host", "environment": {"CUDA_VISIBLE_DEVICES": 0}}, {"too-few-gpus"}),
        (reserving() | {"ipc": "host", "mem_limit": "6g"}, {"host-memory-too-small?"}),
        ({"ipc": "host"}, {"gpu-not-exposed?"}),
    ],
)
def test_a_service_has_only_what_compose_gives_it(settings, expected):
    services = {"llm": {"image": IMAGE, "command": TWO_RANKS, **settings}, "db": {"image": "postgres"}}
    assert faults({"services": services}, "4 x H100") == expected


def test_anchors_extends_and_variables_are_resolved_and_findings_keep_their_lines():
    write(f"MODEL='{SMALL}'  # ours\n", ".env")
    file = """
        x-base: &base
          image: vllm/vllm-openai:${TAG:-v0.11.0}
          ipc: host
          gpus: all
        services:
          first:
            <<: *base
            command: >
              --model ${MODEL}
              --max-model-len 4096
              --tensor-parallel-size ${RANKS:-3}
          second:
            extends: first
            entrypoint: [bash, -c]
            environment: {LENGTH: 1M}
            command:
              - |
                vllm serve $MODEL --served-model-name other \\
                  --gpu-memory-utilization 0.05 \\
                  --max-model-len $$LENGTH
        """
    found = checked(write(file, "compose.yaml")).findings
    assert {(each.code, each.location.line) for each in found} == {
        ("heads-not-divisible", 11),
        ("context-beyond-model", 20),
    }


def test_services_share_a_card_in_their_start_order_and_profiles_do_not_count():
    def service(share, **more):
        return {"image": IMAGE, "gpus": "all", "command": [TINY, f"--gpu-memory-utilization={share}"], **more}

    rising = {"late": service(0.9, depends_on={"early": {}}), "early": service(0.4)}
    assert faults({"services": rising}, "H100", release="0.8.5") == set()
    assert faults({"services": rising}, "H100") == {"gpu-overcommitted"}
    assert faults({"services": {"twice": service(0.6, scale=2)}}, "H100") == {"gpu-overcommitted"}
    assert faults({"services": {name: service(0.9, profiles=[name]) for name in "ab"}}, "H100") == set()


def test_an_unset_variable_of_compose_is_named():
    finding = refusal({"services": {"llm": {"image": IMAGE, "command": "--model ${WHICH:?}"}}})
    assert "WHICH" in finding.message
