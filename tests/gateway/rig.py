"""A real gateway in this process, with the test in the controller's place."""

import asyncio
import json
from dataclasses import dataclass

import aiohttp
from gateway.toy import Toy

from moorage.gateway.access import load_access
from moorage.gateway.server import Gateway, listen
from moorage.runtime.journal import Journal
from moorage.runtime.routes import Routes
from moorage.spec.config_file import load_config
from moorage.spec.findings import Report
from moorage.spec.status import ModelStatus, Status

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return self.json["error"]["code"]

    @property
    def chunks(self):
        events = [event.removeprefix("data: ") for event in self.body.decode().split("\n\n") if event]
        return [json.loads(event) for event in events if event != "[DONE]"]

    @property
    def choices(self):
        return [choice for chunk in self.chunks for choice in chunk.get("choices", ())]

    @property
    def text(self):
        return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in self.choices)

    @property
    def summary(self):
        """All that a client can tell of a stream, but for where its chunks were cut."""
        return {
            "text": self.text,
            "ids": len({(chunk["id"], chunk["created"]) for chunk in self.chunks}),
            "roles": sum("role" in choice.get("delta", {}) for choice in self.choices),
            "finish": [choice["finish_reason"] for choice in self.choices if choice["finish_reason"]],
            "usage": [chunk["usage"] for chunk in self.chunks if not chunk["choices"]],
            "done": self.body.count(b"[DONE]") == 1 and self.body.endswith(b"data: [DONE]\n\n"),
        }


class Rig:
    def __init__(self, runner, folder):
        self.runner, self.folder = runner, folder
        self.routes, self.journal = Routes(), Journal()
        self.toys, self.applied = [], []
        self.wakes = 0
        self.gateway = None
        self.reported = None
        self.apply_gate = asyncio.Event()

    def status(self):
        models = tuple(
            ModelStatus(name, 1, len(route.endpoints), route.ongoing, route.queued)
            for name, route in self.routes.models.items()
        )
        return self.reported or Status((), models, ())

    async def apply(self, request):
        await self.apply_gate.wait()
        self.applied.append(request)
        return Report(())

    def wake(self):
        self.wakes += 1

    async def start(self, replicas=1, *, keys=None, others=None, access_log=None, unauthenticated=False, **settings):
        """Serves the model `chat`, and returns its engines."""
        self.configure({"chat": {"model": "org/chat", **settings}, **(others or {})})
        self.route = self.routes.models["chat"]
        self.key_file = None if keys is None else self.folder / "keys.yaml"
        if self.key_file:
            self.key_file.write_text(json.dumps({"keys": keys}))
        access = load_access("127.0.0.1", api_key_file=self.key_file, allow_unauthenticated=unauthenticated)
        self.token = access.admin_token
        sock = listen("127.0.0.1", 0)
        self.port = sock.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        gateway = Gateway(self.routes, self.journal, self, access, access_log=access_log)
        await gateway.start(sock)
        self.gateway = gateway
        self.session = aiohttp.ClientSession(self.url, connector=aiohttp.TCPConnector(limit=0))
        return [await self.add_replica() for _ in range(replicas)]

    def configure(self, models):
        self.routes.configure(load_config({"models": models}))
        self.routes.announce()

    async def toy(self, model="chat", **options):
        self.toys.append(await Toy(f"{model}/{len(self.toys)}", model, **options).start())
        return self.toys[-1]

    async def add_replica(self, model="chat", **options):
        toy, route = await self.toy(model, **options), self.routes.models[model]
        route.endpoints = [*route.endpoints, toy.endpoint]
        self.routes.announce()
        return toy

    def lose(self, toy, *, coming_back=True):
        toy.endpoint.lost = True
        self.route.endpoints = [endpoint for endpoint in self.route.endpoints if endpoint is not toy.endpoint]
        self.route.worth_waiting, self.route.why_unavailable = coming_back, "its engine died"
        self.routes.announce()

    def next_faults(self, *faults):
        """They befall the next requests, whichever replica takes them."""
        shared = list(faults)
        for toy in self.toys:
            toy.faults = shared

    async def ask(self, method, path, *, key=None, headers=None, **options):
        headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
        async with self.session.request(method, path, headers=headers, **options) as response:
            return Answer(response.status, response.headers, await response.read())

    async def chat(self, *, key=None, headers=None, **fields):
        body = {"model": "chat", "messages": HELLO, **fields}
        return await self.ask("POST", CHAT, key=key, headers=headers, json=body)

    async def complete(self, **fields):
        return await self.ask("POST", COMPLETIONS, json={"model": "chat", "prompt": "Recite:", **fields})

    def in_background(self, **fields):
        return asyncio.create_task(self.chat(**fields))

    async def close(self):
        if self.gateway:
            await self.session.close()
            await self.gateway.close()
        for toy in self.toys:
            await toy.kill()
        # Whatever a test did, the counts that the controller relies on are back at zero.
        assert [toy.endpoint.ongoing for toy in self.toys] == [0] * len(self.toys)
        assert all((route.ongoing, route.queued) == (0, 0) for route in self.routes.models.values())


async def until(condition, seconds=10):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)
