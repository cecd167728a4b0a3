"""Our decode path, on vLLM's GPU model runner."""

from vllm_cc.engine.decode.hooks import install, path_of

__all__ = ["install", "path_of"]
