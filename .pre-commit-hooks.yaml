- id: moorage-check
  name: moorage check
  description: Find what would keep a vLLM, Compose, Kubernetes or Ray Serve deployment from starting.
  entry: moorage check
  language: python
  # Set `files` to your deployment: a file that holds none is an error, and all files are judged as one deployment.
  files: (^|/)([^/]*vllm[^/]*\.(sh|ya?ml)|serve\.ya?ml|lws\.ya?ml)$
  require_serial: true
