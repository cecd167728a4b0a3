"""Our decode path, on vLLM's GPU model runner."""

from vllm_cc.engine.decode.hooks import install, newest_path, path_of

__all__ = ["install", "newest_path", "path_of"]
