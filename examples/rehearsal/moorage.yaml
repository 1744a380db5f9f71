# Three nodes on one machine: two chat replicas that survive the loss of a node, and an embedding model.
survive: node
models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_model_len: 2048
    replicas: 2
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
