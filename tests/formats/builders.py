"""Small deployments, written into the current folder."""

from pathlib import Path
from textwrap import dedent

import pytest
from ruamel.yaml import YAML

from moorage.app.checking import check
from moorage.app.importing import import_deployment
from moorage.formats.reading import read_files
from moorage.spec.cluster_file import load_cluster
from moorage.spec.findings import InputError

TINY = "Qwen/Qwen3-0.6B"
SMALL = "meta-llama/Llama-3.1-8B-Instruct"
LARGE = "meta-llama/Llama-3.1-70B-Instruct"
AWQ = "TheBloke/Mistral-7B-OpenOrca-AWQ"
IMAGE = "vllm/vllm-openai:latest"
SHM = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}


def write(content, name=None):
    """Text is a script unless it is named; a mapping is a YAML document, and a list several."""
    path = Path(name or ("start.sh" if isinstance(content, str) else "deployment.yaml"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(dedent(content).lstrip("\n"), encoding="utf-8")
    else:
        yaml = YAML(typ="safe", pure=True)
        yaml.default_flow_style = False
        yaml.dump_all(content if isinstance(content, list) else [content], path)
    return path


def path_of(content):
    return content if isinstance(content, Path) else write(content)


def cluster(*nodes):
    return load_cluster({"nodes": [node if isinstance(node, dict) else {"gpus": node} for node in nodes]})


def checked(content, *nodes, release=None, **options):
    return check(path_of(content), cluster(*nodes) if nodes else None, engine_version=release, **options)


def faults(content, *nodes, **options):
    """The errors by their codes, and the warnings by their codes with a question mark."""
    found = checked(content, *nodes, **options).findings
    return {each.code + "?" * (each.severity == "warning") for each in found if each.severity != "note"}


def refusal(content, *nodes, **options):
    with pytest.raises(InputError) as raised:
        checked(content, *nodes, **options)
    return raised.value.findings[0]


def engines(content):
    return list(read_files([path_of(content)]).engines())


def imported(*contents, **folders):
    return import_deployment([str(path_of(content)) for content in contents], folders).text


def imported_models(*contents):
    return YAML(typ="safe", pure=True).load(imported(*contents))["models"]


def pod(runs, gpus=1, *, shm=True, env=None, spec=None, **container):
    """A text is run by a shell, and a list is the image's arguments."""
    start = {"command": ["sh", "-c", runs]} if isinstance(runs, str) else {"args": runs}
    container = {
        "name": "engine",
        "image": IMAGE,
        **start,
        "env": [{"name": name, "value": value} for name, value in (env or {}).items()],
        "resources": {"limits": {"nvidia.com/gpu": gpus} if gpus else {}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}] if shm else [],
        **container,
    }
    return {"spec": {"containers": [container], **SHM, **(spec or {})}}


def manifest(kind, spec, name="llm"):
    return {"apiVersion": "any/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def workload(template, replicas=1, kind="Deployment", name="llm"):
    return manifest(kind, {"replicas": replicas, "template": template}, name)


def leader_and_workers(leader, worker, size=2):
    templates = {"size": size, "workerTemplate": worker} | ({"leaderTemplate": leader} if leader else {})
    return manifest("LeaderWorkerSet", {"leaderWorkerTemplate": templates})


def llm_config(name="chat", model=TINY, *, bundles=None, strategy="PACK", replicas=1, actor=None, more=None, **kwargs):
    return {
        "model_loading_config": {"model_id": name, "model_source": model},
        "engine_kwargs": {"max_model_len": 2048, **kwargs},
        "deployment_config": {"num_replicas": replicas, **({"ray_actor_options": actor} if actor else {})},
        **({"placement_group_config": {"bundles": bundles, "strategy": strategy}} if bundles else {}),
        **(more or {}),
    }


def serve_llm(*configs):
    return {"applications": [{"import_path": "ray.serve.llm:build_openai_app", "args": {"llm_configs": list(configs)}}]}


def hand_written(deployment, **args):
    application = {"import_path": "app:build", "args": {"model": TINY, **args}}
    return {"applications": [application | {"deployments": [{"name": "Model", **deployment}]}]}


def ray_llm(name="chat", model=TINY, *, generation=None, deployment=None, kwargs=None, **scaling):
    engine = {"model_id": name, "hf_model_id": model, "engine_kwargs": kwargs or {}, "generation": generation or {}}
    return {"engine_config": engine, "scaling_config": scaling, "deployment_config": deployment or {}}
