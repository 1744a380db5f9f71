"""Stands in for the `vllm` command where a test is about faults, load or placement rather than models.

It counts: every answer is " 0 1 2 ...", a number a token, and a continued answer goes on from its last number.
Variables script it: SCRIPTED_DELAY (seconds a token), SCRIPTED_START (seconds to start), SCRIPTED_CRASH (a line to
print before exiting with code 1), SCRIPTED_RECORD (a folder that gets each start's arguments and environment).
The prompt `poison` kills it.
"""

import argparse
import asyncio
import json
import os
import re
import shlex
import sys
import time
import uuid
from pathlib import Path

from aiohttp import web

VERSION = "0.33.0"
DEFAULT_TOKENS = 16


def install(folder):
    """Write an executable to give as `engines.vllm.command`."""
    command = Path(folder) / "scripted-vllm"
    run = shlex.join([sys.executable, __file__])
    command.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo {VERSION}\nexec {run} "$@"\n')
    command.chmod(0o755)
    return str(command)


def starts(folder):
    """What each engine that recorded into `folder` was started with, oldest first."""
    return sorted(
        (json.loads(path.read_text()) for path in Path(folder).glob("*.start")), key=lambda each: each["time"]
    )


def counted(tokens):
    """The whole answer of this many tokens."""
    return "".join(f" {number}" for number in range(tokens))


class Engine:
    def __init__(self, name):
        self.name = name
        self.generated = 0
        self.delay = float(os.environ.get("SCRIPTED_DELAY", 0))

    @web.middleware
    async def require_key(self, request, handler):
        key = os.environ.get("VLLM_API_KEY")
        if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    async def health(self, request):
        return web.Response()

    async def metrics(self, request):
        lines = [
            f'vllm:generation_tokens_total{{engine="0"}} {self.generated}',
            'vllm:kv_cache_usage_perc{engine="0"} 0.25',
            'vllm:cache_config_info{kv_cache_size_tokens="4096"} 1.0',
        ]
        return web.Response(text="\n".join(lines))

    async def embed(self, request):
        data = [{"object": "embedding", "index": 0, "embedding": [1.0, 0.0]}]
        return web.json_response({"object": "list", "model": self.name, "data": data})

    async def generate(self, request):
        body = await request.json()
        chat = "messages" in body
        said = str(body["messages"][-1]["content"] if chat else body["prompt"])
        if "poison" in json.dumps(body):
            os._exit(1)
        so_far = re.findall(r" (\d+)", said) if not chat or body.get("continue_final_message") else []
        first = int(so_far[-1]) + 1 if so_far else 0
        count = body.get("max_completion_tokens") or body.get("max_tokens") or DEFAULT_TOKENS
        usage = {"prompt_tokens": 5 + first, "completion_tokens": count, "total_tokens": 5 + first + count}
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.name}
        if body.get("stream"):
            return await self._stream(request, body, head, self._tokens(first, count), usage)
        text = "".join([token async for token in self._tokens(first, count)])
        content = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        choice = {"index": 0, **content, "finish_reason": "length"}
        kind = "chat.completion" if chat else "text_completion"
        return web.json_response({**head, "object": kind, "choices": [choice], "usage": usage})

    async def _stream(self, request, body, head, tokens, usage):
        chat, options = "messages" in body, body.get("stream_options") or {}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(**fields):
            chunk = {**head, "object": "chat.completion.chunk" if chat else "text_completion", **fields}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        def choice(text, finish=None):
            return [{"index": 0, **({"delta": {"content": text}} if chat else {"text": text}), "finish_reason": finish}]

        if chat:
            await send(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
        async for token in tokens:
            await send(choices=choice(token))
        await send(choices=choice("", "length"))
        if options.get("include_usage"):
            await send(choices=[], usage=usage)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _tokens(self, first, count):
        for number in range(first, first + count):
            await asyncio.sleep(self.delay)
            self.generated += 1
            yield f" {number}"


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--served-model-name", "--host", "--port"):
        parser.add_argument(flag)
    parser.add_argument("--headless", action="store_true")
    args, _ = parser.parse_known_args()
    if folder := os.environ.get("SCRIPTED_RECORD"):
        record = {"time": time.time(), "pid": os.getpid(), "model": args.served_model_name}
        partial = Path(folder, f"{os.getpid()}.partial")
        partial.write_text(json.dumps({**record, "argv": sys.argv[1:], "env": dict(os.environ)}))
        partial.rename(partial.with_suffix(".start"))
    print(f"scripted engine for {args.served_model_name}, key {os.environ.get('VLLM_API_KEY')}")
    time.sleep(float(os.environ.get("SCRIPTED_START", 0)))
    if last_words := os.environ.get("SCRIPTED_CRASH"):
        sys.exit(last_words)
    while args.headless:
        time.sleep(60)

    engine = Engine(args.served_model_name)
    app = web.Application(middlewares=[engine.require_key])
    app.router.add_get("/health", engine.health)
    app.router.add_get("/metrics", engine.metrics)
    app.router.add_post("/v1/embeddings", engine.embed)
    app.router.add_post("/v1/completions", engine.generate)
    app.router.add_post("/v1/chat/completions", engine.generate)
    web.run_app(app, host=args.host, port=int(args.port), print=None, handler_cancellation=True, shutdown_timeout=1)


if __name__ == "__main__":
    main()
