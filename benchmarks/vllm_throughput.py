"""Tokens a second through the gateway, over those of the same vLLM process called directly. Exits 1 below the target.

python benchmarks/vllm_throughput.py VLLM_COMMAND
"""

import argparse
import sys
import tempfile
from pathlib import Path

import psutil
from load import CLIENTS, compare

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.serving import CHAT_MODEL, served

TARGET = 0.97


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    # One thread, so that the gateway and the client do not take a core from under the engine.
    model = {"model": CHAT_MODEL, "max_model_len": 1024, "max_num_seqs": max(CLIENTS), "env": {"OMP_NUM_THREADS": 1}}
    config = {"engines": {"vllm": {"command": options.command}}, "models": {"chat": model}}
    with tempfile.TemporaryDirectory() as folder, served(folder, config) as server:
        engine = psutil.Process(server.pids()[0])
        words = engine.cmdline()
        direct = f"http://127.0.0.1:{words[words.index('--port') + 1]}/v1"
        key = engine.environ()["VLLM_API_KEY"]
        ratios = compare(f"{server.url}/v1", direct, "chat", options.rounds, options.max_tokens, key)
    if min(ratios) < TARGET:
        sys.exit(f"Below the target of {TARGET}.")


if __name__ == "__main__":
    main()
