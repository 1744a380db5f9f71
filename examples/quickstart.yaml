# Two small models that run on any Linux machine, with or without a GPU.
models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_model_len: 4096
    concurrency: 4
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
