"""Reads a model's small files from a folder or the hub."""

import json
import os
from dataclasses import replace
from pathlib import Path

from moorage.sizing.describe import describe
from moorage.sizing.shape import ModelShape
from moorage.spec.config import ModelConfig
from moorage.spec.findings import Code, InputError, error


def read_model(model: ModelConfig) -> ModelShape:
    roots = [Path(root) for root in os.environ.get("MOORAGE_MODEL_PATH", "").split(os.pathsep) if root]
    folders = [Path(model.source), *(root / model.source for root in roots)]
    folder, revision = next((each for each in folders if (each / "config.json").is_file()), None), None
    if folder is None:
        from huggingface_hub import hf_hub_download

        try:
            folder = Path(hf_hub_download(model.source, "config.json", revision=model.revision)).parent
        except (OSError, ValueError):
            raise InputError(error(Code.MODEL_NOT_FOUND, f"no model named {model.source}")) from None
        revision = folder.name
    config = json.loads((folder / "config.json").read_bytes()) | model.hf_overrides
    sentence = folder / "sentence_bert_config.json"
    length = json.loads(sentence.read_bytes())["max_seq_length"] if sentence.exists() else None
    shape = describe(config, pooled=config.get("model_type") == "bert", sentence_length=length)
    return replace(shape, revision=revision)
