"""Which engines this machine has, and at which release, found without importing them."""

import re
import shutil
import subprocess
from functools import cache
from importlib import metadata, util
from pathlib import Path

from moorage.spec.config import Config

VERSION_DEADLINE_SECONDS = 60
_BUILTIN_NEEDS = ("torch", "transformers", "accelerate")


def installed_engines(config: Config) -> dict[str, str]:
    versions = {}
    if (command := shutil.which(config.engines.vllm.command)) and (
        version := _vllm_version(command, Path(command).stat().st_mtime)
    ):
        versions["vllm"] = version
    if all(map(util.find_spec, _BUILTIN_NEEDS)):
        versions["builtin"] = metadata.version("moorage")
    return versions


@cache
def _vllm_version(command: str, changed_at: float) -> str | None:
    """From the package beside the command. Only a wrapper script is asked, as that takes many seconds.

    `changed_at` is part of the cache's key, so that an upgrade is noticed.
    """
    prefix = Path(command).resolve().parent.parent
    folders = [str(folder) for folder in prefix.glob("lib*/python3*/*-packages")]
    for distribution in metadata.distributions(name="vllm", path=folders):
        return distribution.version
    try:
        said = subprocess.run([command, "--version"], capture_output=True, text=True, timeout=VERSION_DEADLINE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    versions = re.findall(r"^v?(\d+\.\d+\.\S+)$", said.stdout, re.MULTILINE)
    return versions[-1] if versions else None
