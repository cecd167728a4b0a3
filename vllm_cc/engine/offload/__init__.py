"""KV offload, through the spec hook of vLLM's offloading connector."""
