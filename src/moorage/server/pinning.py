"""Resolves each of a model's sources to one commit, so that every node loads the same files."""

import glob
import os
from dataclasses import replace
from pathlib import Path

from moorage.agent.files import has_all_weights
from moorage.spec.config import ModelConfig
from moorage.spec.findings import Code, InputError, error
from moorage.spec.sources import Need, Source, Sources

HUB_DEADLINE_SECONDS = 10


def pin_sources(model: ModelConfig, planned_commit: str | None, *, dummy_weights: bool = False) -> Sources:
    """`planned_commit` is the one that the plan was sized from, when that came from the hub.

    With `dummy_weights` there are no adapters either. Their slots take the same memory when empty.
    """
    need = Need.ALL_BUT_WEIGHTS if dummy_weights else Need.WEIGHTS
    wanted = Source(model.source, planned_commit, need, with_code=model.trust_remote_code)
    tokenizer = model.tokenizer and Source(model.tokenizer, need=Need.TOKENIZER, with_code=model.trust_remote_code)
    return Sources(
        wanted if planned_commit else _pin(wanted, model.revision),
        _pin(tokenizer) if tokenizer else None,
        () if dummy_weights else tuple((name, _pin(Source(source))) for name, source in model.adapters.items()),
    )


def hub_token() -> str | None:
    from huggingface_hub import get_token

    return get_token()


def _pin(source: Source, revision: str | None = None) -> Source:
    if Path(source.name).is_absolute() or Path(source.name).is_dir():
        return replace(source, name=str(Path(source.name).absolute()))
    for root in filter(None, os.environ.get("MOORAGE_MODEL_PATH", "").split(os.pathsep)):
        folder = Path(root, source.name).absolute()
        # A folder with a config alone is there for planning, and the hub has the rest.
        is_enough = source.need is Need.ALL_BUT_WEIGHTS and any(folder.glob("tokenizer*"))
        if is_enough or (folder.is_dir() and has_all_weights(folder)):
            return replace(source, name=str(folder))
    return replace(source, commit=_commit_of(source.name, revision or "main"))


def _commit_of(name: str, revision: str) -> str:
    import httpx2
    from huggingface_hub import constants, errors, model_info

    try:
        return str(model_info(name, revision=revision, timeout=HUB_DEADLINE_SECONDS).sha)
    except (errors.OfflineModeIsEnabled, httpx2.TransportError) as cause:
        cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        if (cached / "refs" / revision).is_file():
            return (cached / "refs" / revision).read_text()
        # Files that were fetched by their commit leave no record of the branch.
        if snapshots := list(cached.glob(f"snapshots/{'*' if revision == 'main' else glob.escape(revision)}")):
            return max(snapshots, key=lambda folder: folder.stat().st_mtime).name
        message = f"{name} is not in the cache, and the hub is out of reach ({cause})"
        raise InputError(error(Code.HUB_UNREACHABLE, message, "give a folder that holds its files")) from cause
    except (errors.HfHubHTTPError, errors.HFValidationError) as cause:
        message = f"the hub has no {name} at revision {revision} that you may read"
        raise InputError(error(Code.MODEL_NOT_FOUND, message, "check the name, and HF_TOKEN")) from cause
