"""Prefix-cache hits and time to first token on two real vLLM replicas: Moorage's routing beside round robin.

    python benchmarks/prefix_affinity.py --vllm PATH

Conversations of several turns, each about a text of its own, go through the gateway, or straight to the same two
engines in turn. The two ways alternate, each time with texts that no engine has seen. For round robin, each engine's
port and key are read from its process, so run this as the server's user on a machine that holds both replicas.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle

import aiohttp
import psutil
from gateway_peers import CHAT
from gateway_rig import KEY, moorage, replicas_of, session

WORDS = "anchor berth cargo dock engine ferry gale harbour island jetty keel light mast north oar pier rope sail tide"


@dataclass(frozen=True)
class Target:
    url: str
    key: str

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"}


@dataclass
class Outcome:
    hits: float = 0
    queries: float = 0
    first_turns: list[float] = field(default_factory=list)
    later_turns: list[float] = field(default_factory=list)


def engine_of(replica: dict) -> Target:
    process = psutil.Process(replica["pids"][0])
    port = re.search(r"--port[= ](\d+)", " ".join(process.cmdline()))[1]
    return Target(f"http://127.0.0.1:{port}", process.environ()["VLLM_API_KEY"])


async def cache_counts(client: aiohttp.ClientSession, engines: list[Target]) -> list[float]:
    """Prompt tokens found in the cache, and looked for."""
    pages = "".join([await (await client.get(f"{each.url}/metrics", headers=each.headers)).text() for each in engines])
    samples = (re.findall(rf"(?m)^vllm:prefix_cache_{kind}_total\S* (\S+)", pages) for kind in ("hits", "queries"))
    return [sum(map(float, values)) for values in samples]


async def turn(client: aiohttp.ClientSession, target: Target, messages: list[dict]) -> tuple[float, str]:
    body = {"model": "chat", "messages": messages, "stream": True, "max_tokens": 16, "temperature": 0}
    started, first, text = time.perf_counter(), None, ""
    async with client.post(target.url + CHAT, json=body, headers=target.headers, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                first = first or time.perf_counter() - started
                text += json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"].get("content") or ""
    return first, text


async def converse(
    client: aiohttp.ClientSession, targets: Iterator[Target], seed: str, turns: int, to: Outcome
) -> None:
    rng, messages = random.Random(seed), []
    for number in range(turns):
        await asyncio.sleep(rng.uniform(0, 2))  # People do not take their turns in step.
        words = " ".join(rng.choices(WORDS.split(), k=40 if number else 400))
        messages.append({"role": "user", "content": f"{words}\nWhich of these words came first?"})
        waited, answer = await turn(client, next(targets), messages)
        messages.append({"role": "assistant", "content": answer})
        (to.later_turns if number else to.first_turns).append(waited)


async def compare(gateway: Target, engines: list[Target], args: argparse.Namespace) -> dict[str, Outcome]:
    ways = {"round robin": cycle(engines), "Moorage": cycle([gateway])}
    outcomes = {way: Outcome() for way in ways}
    async with session() as client:
        await asyncio.gather(*(converse(client, cycle([engine]), "warm", 1, Outcome()) for engine in engines))
        for number in range(args.rounds):
            for way in sorted(ways, reverse=bool(number % 2)):
                outcome, (hits, queries) = outcomes[way], await cache_counts(client, engines)
                seeds = (f"{way} {number} {each}" for each in range(args.conversations))
                await asyncio.gather(*(converse(client, ways[way], seed, args.turns, outcome) for seed in seeds))
                after = await cache_counts(client, engines)
                outcome.hits += after[0] - hits
                outcome.queries += after[1] - queries
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", default="vllm", metavar="PATH")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=4, help="at once")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    # Each cache holds every conversation of a round, so round robin loses nothing to eviction.
    chat = {
        "model": args.model,
        "engine": "vllm",
        "replicas": 2,
        "max_model_len": 2048,
        "concurrency": args.conversations,
    }
    chat |= {"dtype": "float32", "env": {"OMP_NUM_THREADS": "1"}}
    with moorage({"engines": {"vllm": {"command": args.vllm}}, "models": {"chat": chat}}) as server:
        engines = [engine_of(replica) for replica in replicas_of(server)]
        outcomes = asyncio.run(compare(Target(server.url, KEY), engines, args))
    print(f"{'':12}{'hit rate':>9}{'tokens computed':>17}   seconds to first token: first turns; later turns")
    for way, outcome in outcomes.items():
        later, computed = outcome.later_turns, outcome.queries - outcome.hits
        print(
            f"{way:12}{outcome.hits / outcome.queries:9.1%}{computed:17,.0f}   "
            f"mean {statistics.mean(outcome.first_turns):.2f}; mean {statistics.mean(later):.2f}, "
            f"median {statistics.median(later):.2f}, 90th percentile {statistics.quantiles(later, n=10)[-1]:.2f}"
        )


if __name__ == "__main__":
    main()
