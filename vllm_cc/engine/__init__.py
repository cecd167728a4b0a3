"""Where we attach to vLLM. The only package that imports it."""
