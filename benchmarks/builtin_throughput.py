"""Tokens a second of `moorage serve` on its built-in engine, over `transformers serve --continuous-batching`, on a CPU.

Both servers run at once with the same model, dtype, threads and batch limit. Rounds alternate between them, so that
other load on the machine falls on both alike. Exits 1 if a ratio is below the target.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from load import CLIENTS, compare

TARGET = 0.95
DTYPE = "float32"
BATCH_TOKENS = 512
START_SECONDS = 300


def moorage_command(folder: str, port: int, threads: int, scratch: Path) -> list[str]:
    sizes = {
        "max_model_len": 1024,
        "concurrency": 8,
        "max_num_seqs": max(CLIENTS),
        "max_num_batched_tokens": BATCH_TOKENS,
    }
    model = {"model": folder, "engine": "builtin", "dtype": DTYPE, "env": {"OMP_NUM_THREADS": threads}, **sizes}
    (scratch / "moorage.yaml").write_text(json.dumps({"models": {folder: model}}))
    return [str(Path(sys.executable).with_name("moorage")), "serve", str(scratch / "moorage.yaml"), "--port", str(port)]


def transformers_command(folder: str, port: int) -> list[str]:
    # Left to itself it takes most of the machine's memory for a cache. 32 blocks of 256 tokens hold every client.
    return [
        *(str(Path(sys.executable).with_name("transformers")), "serve", folder, "--continuous-batching"),
        *f"--host 127.0.0.1 --port {port} --device cpu --dtype {DTYPE} --attn-implementation sdpa".split(),
        *f"--cb-num-blocks 32 --cb-max-batch-tokens {BATCH_TOKENS}".split(),
    ]


@contextmanager
def serving(command: list[str], port: int, threads: int, ready: str) -> Iterator[str]:
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment = os.environ | quiet | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_up(f"http://127.0.0.1:{port}{ready}"):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} did not start:\n{log.read()}")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def is_up(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    folder = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"])
    our_port, their_port = free_ports()
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(
            moorage_command(folder, our_port, options.threads, Path(scratch)), our_port, options.threads, "/ready"
        ) as our_url,
        serving(transformers_command(folder, their_port), their_port, options.threads, "/health") as their_url,
    ):
        print(f"{options.model}, {DTYPE}, threads: {options.threads}; tokens a second")
        ratios = compare(our_url, their_url, folder, options.rounds, options.max_tokens)
    if min(ratios) < TARGET:
        sys.exit(f"Below the target of {TARGET}.")


if __name__ == "__main__":
    main()
