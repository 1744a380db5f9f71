"""A Ray client that deploys examples/inside-ray-serve with the given config, and prints what it sees."""

import json
import runpy
import socket
import sys
from pathlib import Path

import openai
import ray
from ray import serve

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
example = runpy.run_path(str(Path(__file__).parents[2] / "examples/inside-ray-serve/app.py"))
ray.init(log_to_driver=False)
serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
try:
    serve.run(example["build"]({"config": sys.argv[1]}))
    ask = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused").completions.create
    seen = {
        "gpus_in_use": ray.cluster_resources()["GPU"] - ray.available_resources()["GPU"],
        "answer": ask(model="llama", prompt="Count.", max_tokens=4).choices[0].text,
        "streamed": "".join(
            each.choices[0].text for each in ask(model="llama", prompt="Count.", max_tokens=4, stream=True)
        ),
    }
finally:
    serve.shutdown()
print(json.dumps(seen))
