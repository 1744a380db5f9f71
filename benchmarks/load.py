"""A streaming load client: tokens a second at N clients, against any OpenAI-compatible server.

python benchmarks/load.py http://127.0.0.1:8000/v1 MODEL --clients 16
"""

import argparse
import asyncio
import json
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

CLIENTS = (1, 16)
TOPICS = ("a lighthouse keeper", "a long sea voyage", "a city under the ice", "a clockmaker", "a desert caravan")


@dataclass(frozen=True)
class Throughput:
    tokens: int
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def total(runs: Sequence[Throughput]) -> Throughput:
    return Throughput(sum(run.tokens for run in runs), sum(run.seconds for run in runs))


def measure(
    url: str, model: str, clients: int, *, requests: int = 1, max_tokens: int = 64, api_key: str | None = None
) -> Throughput:
    """Each client streams `requests` greedy chats in turn. `url` ends in /v1. Tokens are as the server counts them."""
    return asyncio.run(_measure(url, model, clients, requests, max_tokens, api_key))


def compare(ours: str, theirs: str, model: str, rounds: int, max_tokens: int, key: str | None = None) -> list[float]:
    """Prints and returns the ratio at each number of clients. Rounds alternate, so other load falls on both alike."""
    print("clients  Moorage   the other  ratio  in each round")
    ratios = []
    for clients in CLIENTS:
        runs: dict[str, list[Throughput]] = {ours: [], theirs: []}
        for url in runs:
            measure(url, model, clients, max_tokens=4, api_key=key)  # Warms up.
        for number in range(rounds):
            for url in (theirs, ours) if number % 2 else (ours, theirs):
                runs[url].append(measure(url, model, clients, max_tokens=max_tokens, api_key=key))
        first, second = (total(side).tokens_per_second for side in runs.values())
        each = " ".join(f"{a.tokens_per_second / b.tokens_per_second:.2f}" for a, b in zip(*runs.values(), strict=True))
        ratios.append(first / second)
        print(f"{clients:7}  {first:7.1f}  {second:10.1f}  {ratios[-1]:5.2f}  {each}", flush=True)
    return ratios


async def _measure(url: str, model: str, clients: int, requests: int, max_tokens: int, key: str | None) -> Throughput:
    async def client(number: int) -> int:
        return sum([await _stream(session, url, _chat(model, number + turn, max_tokens)) for turn in range(requests)])

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(sock_read=300),
    ) as session:
        start = time.perf_counter()
        tokens = await asyncio.gather(*map(client, range(clients)))
        return Throughput(sum(tokens), time.perf_counter() - start)


def _chat(model: str, number: int, max_tokens: int) -> dict[str, object]:
    # The prompt opens with something new each time, so that no server's prefix cache can skip the work.
    messages = [
        {"role": "system", "content": f"{uuid.uuid4().int % 10**6:06}: you are a storyteller."},
        {"role": "user", "content": f"Write a long story about {TOPICS[number % len(TOPICS)]}."},
    ]
    return {
        "model": model,
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _stream(session: aiohttp.ClientSession, url: str, body: dict[str, object]) -> int:
    usage = None
    async with session.post(f"{url.rstrip('/')}/chat/completions", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise RuntimeError(f"{url} failed in a stream: {chunk['error']}")
                usage = chunk.get("usage") or usage
    if usage is None:
        raise RuntimeError(f"{url} ended a stream without its usage")
    return int(usage["completion_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Tokens a second at N clients. Sends OPENAI_API_KEY, if set.")
    parser.add_argument("url", help="ends in /v1")
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--requests", type=int, default=1, help="for each client")
    parser.add_argument("--max-tokens", type=int, default=64)
    result = measure(**vars(parser.parse_args()), api_key=os.environ.get("OPENAI_API_KEY"))
    print(f"{result.tokens} tokens in {result.seconds:.1f} s: {result.tokens_per_second:.1f} a second")


if __name__ == "__main__":
    main()
