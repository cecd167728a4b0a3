"""`vllm-cc verify`: stock vLLM, then --cc-aware, on the operator's own model and GPUs."""
