# Spellings that version 1 accepts. Never edit this file: it stands for what users have stored.
Nodes:
- {name: 7, GPUs: 'h100:2', cpus: '8', memory: 64g}
- {name: mixed, gpus: '2xL4 + T4, RTX 4090 x 1'}
- {name: bare, gpus: 4090}
- {name: long, gpus: {Card: NVIDIA H100 80GB HBM3, count: '1', used: 0, compute-capability: }}
- {name: none, gpus: 0}
- {name: empty, gpus: }
