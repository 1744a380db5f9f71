"""Tokens a second of the built-in engine over those of `transformers serve --continuous-batching`, on a CPU.

Both servers run at once with the same model, dtype, threads and batch limit. Rounds alternate between them, so that
other load on the machine falls on both alike. Exits 1 if a ratio is below the target.
"""

import argparse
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
from load import Throughput, measure, total

TARGET = 0.95
CLIENTS = (1, 16)
DTYPE = "float32"
BATCH_TOKENS = 512
START_SECONDS = 300


def builtin_command(folder: str, port: int) -> list[str]:
    return [
        *(sys.executable, "-m", "moorage.builtin", "--model", folder, "--served-model-name", folder),
        *f"--host 127.0.0.1 --port {port} --device cpu --dtype {DTYPE} --runner generate --max-model-len 1024".split(),
        *f"--max-num-seqs {max(CLIENTS)} --max-num-batched-tokens {BATCH_TOKENS}".split(),
        *f"--kv-cache-bytes {2**29} --memory-bytes {2**32}".split(),
    ]


def transformers_command(folder: str, port: int) -> list[str]:
    # Left to itself it takes most of the machine's memory for a cache. 32 blocks of 256 tokens hold every client.
    return [
        *(str(Path(sys.executable).with_name("transformers")), "serve", folder, "--continuous-batching"),
        *f"--host 127.0.0.1 --port {port} --device cpu --dtype {DTYPE} --attn-implementation sdpa".split(),
        *f"--cb-num-blocks 32 --cb-max-batch-tokens {BATCH_TOKENS}".split(),
    ]


@contextmanager
def serving(command: list[str], port: int, threads: int) -> Iterator[str]:
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment = os.environ | quiet | {"OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_up(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} did not start:\n{log.read()}")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def is_up(port: int) -> bool:
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def compare(urls: tuple[str, str], model: str, clients: int, rounds: int, max_tokens: int) -> list[list[Throughput]]:
    runs: dict[str, list[Throughput]] = {url: [] for url in urls}
    for url in urls:
        measure(url, model, clients, max_tokens=4)  # warms up
    for number in range(rounds):
        for url in urls if number % 2 == 0 else urls[::-1]:
            runs[url].append(measure(url, model, clients, max_tokens=max_tokens))
    return [runs[url] for url in urls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    folder = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"])
    our_port, their_port = free_ports()
    ratios = []
    with (
        serving(builtin_command(folder, our_port), our_port, options.threads) as our_url,
        serving(transformers_command(folder, their_port), their_port, options.threads) as their_url,
    ):
        print(f"{options.model}, {DTYPE}, threads: {options.threads}; tokens a second")
        print("clients  built-in  transformers serve  ratio  in each round")
        for clients in CLIENTS:
            runs = compare((our_url, their_url), folder, clients, options.rounds, options.max_tokens)
            ours, theirs = (total(side).tokens_per_second for side in runs)
            each = " ".join(f"{a.tokens_per_second / b.tokens_per_second:.2f}" for a, b in zip(*runs, strict=True))
            ratios.append(ours / theirs)
            print(f"{clients:7}  {ours:8.1f}  {theirs:18.1f}  {ratios[-1]:5.2f}  {each}", flush=True)
    if min(ratios) < TARGET:
        sys.exit(f"Below the target of {TARGET}.")


if __name__ == "__main__":
    main()
