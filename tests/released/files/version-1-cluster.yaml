# Every key of version 1. Never edit this file: it stands for what users have stored.
version: 1
nodes:
- {name: big, count: 2, gpus: 8 x H100, cpus: 96, memory: 1TiB, resources: {ssd: 1}}
- gpus: [RTX 3090, {card: Prototype, count: 2, memory: 12GiB, compute_capability: 8.6, used: 900MiB}]
- gpus: []
