"""How long planning takes, beside importing its dependencies and beside a plan a tenth of the size.

usage: python benchmarks/planning.py [--runs N]

Each figure is a whole `moorage plan --json` process, the fastest of N, with the runs interleaved.
Exits 1 when a target is missed.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import moorage

MODELS = Path(__file__).resolve().parent.parent / "examples" / "models"
SOURCES = (
    "meta-llama/Llama-3.1-70B-Instruct",
    "meta-llama/Llama-3.1-8B-Instruct",
    "Qwen/Qwen3-0.6B",
    "HuggingFaceH4/zephyr-7b-alpha",
    "TheBloke/Phind-CodeLlama-34B-v2-AWQ",
)
DEPENDENCIES = (
    "import aiohttp, highspy, jinja2, psutil, pydantic, rich.console, ruamel.yaml; "
    "from huggingface_hub import hf_hub_download"
)
MOORAGE = "import sys; from moorage.cli.main import main; sys.exit(main())"


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def plan_command(folder: Path, models: int, nodes: int) -> list[str]:
    """No two models are sized alike, so that none can reuse another's layouts."""
    entries = {
        f"model-{number}": {
            "model": SOURCES[number % len(SOURCES)],
            "replicas": 1 + number % 3,
            "max_model_len": 8192 + 16 * number,
        }
        for number in range(models)
    }
    path = folder / f"{models}.yaml"
    path.write_text(json.dumps({"models": entries}))
    return [sys.executable, "-c", MOORAGE, "plan", str(path), "--gpus", "8xH100", "--nodes", str(nodes), "--json"]


def measure(command: list[str]) -> Cost:
    environment = os.environ | {"MOORAGE_MODEL_PATH": str(MODELS), "HF_HUB_OFFLINE": "1"}
    started = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"exit {process.returncode} from {' '.join(command[3:])}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 10**6)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    compileall.compile_dir(Path(moorage.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        commands = {
            "importing the dependencies": [sys.executable, "-c", DEPENDENCIES],
            "3 models on 8 cards": plan_command(Path(name), 3, 1),
            "20 models on 104 cards": plan_command(Path(name), 20, 13),
            "200 models on 1,024 cards": plan_command(Path(name), 200, 128),
        }
        rounds = [[measure(command) for command in commands.values()] for _ in range(runs)]
    imports, few, tenth, large = costs = [min(each) for each in zip(*rounds, strict=True)]
    for label, cost in zip(commands, costs, strict=True):
        print(f"{label:28} {cost.seconds:6.2f} s {cost.megabytes:5.0f} MB")
    targets = (
        ("a few models / the imports", few.seconds / imports.seconds, 2),
        ("200 models / a tenth of that", large.seconds / tenth.seconds, 15),
        ("200 models, MB", large.megabytes, 500),
    )
    for label, value, most in targets:
        print(f"{'ok  ' if value <= most else 'MISS'} {label}: {value:.2f} (at most {most})")
    return 0 if all(value <= most for _, value, most in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
