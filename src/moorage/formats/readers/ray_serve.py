"""A Ray Serve file: applications of `ray.serve.llm`, of ray-llm, or written by hand."""

import re
from dataclasses import replace

from moorage.formats.files import Files, not_here
from moorage.formats.form import Application, Deployment, Engine, Option, joined
from moorage.formats.options import options_of
from moorage.formats.readers import ray_llm
from moorage.formats.readers import serve_options as serve
from moorage.formats.readers.hand_written import read_hand_written
from moorage.formats.readers.processes import pinned_release
from moorage.formats.tree import MAX_COUNT, Tree, trees_in

MAX_RANKS = 1024
_RAY_LLM = re.compile(r"^(rayllm|aviary)\b")
_READ = ("model_loading_config", "engine_kwargs", "deployment_config", "accelerator_type", "runtime_env", "llm_engine")


def is_serve_file(document: Tree) -> bool:
    return document.has("import_path") or (document.has("applications") and "import_path" in str(document.data))


def is_llm_config(document: Tree) -> bool:
    return document.has("model_loading_config")


def read_serve(document: Tree, files: Files, version: str | None = None) -> Deployment:
    found = joined(
        _application(each, files) for each in (document["applications"] if document.has("applications") else [document])
    )
    applications = (
        replace(each, engine=replace(each.engine, version=each.engine.version or version)) if each.engine else each
        for each in found.applications
    )
    return replace(found, applications=tuple(applications))


def _application(written: Tree, files: Files) -> Deployment:
    args = written["args"]
    configs = [
        each
        for key in ("llm_configs", "llm_config", "prefill_config", "decode_config")
        for each in args[key].one_or_many()
    ]
    if configs:
        return Deployment(
            applications=tuple(read_llm_config(_followed(each, files), files, written) for each in configs)
        )
    if args["models"] and (_RAY_LLM.search(written["import_path"].text) or "engine_config" in str(args.data)):
        models = [each for key in ("models", "embedding_models") for each in args[key].one_or_many()]
        return Deployment(applications=tuple(ray_llm.read_model(_followed(each, files), files) for each in models))
    return read_hand_written(written, files)


def _followed(config: Tree, files: Files) -> Tree:
    """A model may be written in place, or in a file that is named from the Serve file's folder or the one above."""
    if not isinstance(config.data, str):
        return config
    if "\n" in config.text:
        return next(iter(trees_in(config.word)), config)
    names = (config.text, f"../{config.text}", config.text.rpartition("/")[2])
    text = next(filter(None, map(files.read, names)), None)
    if text is None:
        raise not_here("the model file", config.word)
    return next(iter(trees_in(text)), config)


def read_llm_config(config: Tree, files: Files, application: Tree | None = None) -> Application:
    deployment, placement, kwargs = (
        config["deployment_config"],
        config["placement_group_config"],
        config["engine_kwargs"],
    )
    ranks = min(kwargs["tensor_parallel_size"].count(1) * kwargs["pipeline_parallel_size"].count(1), MAX_RANKS)
    for_each_rank = placement["bundle_per_worker"] or config["resources_per_bundle"]
    written = [for_each_rank] * ranks if for_each_rank else list(placement["bundles"])
    selector = serve.card_selector(config["accelerator_type"])
    bundles = tuple(selector | bundle for bundle in list(map(serve.bundle_of, written)) or [{"GPU": 1.0}] * ranks)
    actor = serve.actor_of(deployment["ray_actor_options"])
    owners = [application] if application else []
    runtime_envs = [each["runtime_env"] for each in (*owners, deployment["ray_actor_options"], config)]
    name = config["model_loading_config"]["model_id"]
    engine = Engine(
        name.location,
        options_of(kwargs) | _names(config["model_loading_config"]),
        serve.variables_of(*runtime_envs),
        files,
        version=pinned_release(serve.packages_of(*runtime_envs)),
        prefix="engine_kwargs.",
        serving=serve.serving_of(deployment) | {"gpu": serve.cards_in(actor, *bundles)},
        left_out=(*(key for key, _ in config.items() if key not in _READ), *serve.left_out_of(deployment)),
    )
    places = serve.places_in(deployment, written[0] if written else kwargs["tensor_parallel_size"], *written)
    places |= dict.fromkeys(selector, config["accelerator_type"].location)
    replicas = min(serve.least_replicas(deployment).count(1) * kwargs["data_parallel_size"].count(1), MAX_COUNT)
    strategy = serve.strategy_of(placement["strategy"])
    return Application("serve-llm", name.text, name.location, engine, replicas, actor, bundles, strategy, places)


def _names(loading: Tree) -> dict[str, Option]:
    name, source = loading["model_id"], loading["model_source"]
    source = source["bucket_uri"] if source.has("bucket_uri") else source
    named = {"model": source or name, "served_model_name": name, "tokenizer": loading["tokenizer_source"]}
    return {option: Option(value.text, value.location) for option, value in named.items() if value}
