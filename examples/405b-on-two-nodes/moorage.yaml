# Too large for one node. The planner splits it over both GPU nodes, and puts no rank on the head.
models:
  llama:
    model: meta-llama/Llama-3.1-405B-Instruct
