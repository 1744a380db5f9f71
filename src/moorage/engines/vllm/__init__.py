"""vLLM. `releases` holds all that differs between its releases."""
