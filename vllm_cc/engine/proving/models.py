"""Tells a model whose own code runs in the runner's step, by rules that a proof may not meet."""

from abc import ABC


def takes_part_in_steps(model_state: type) -> bool:
    """Whether a model's own subclass does more than set things up."""
    own = (kind for kind in model_state.__mro__ if kind not in (ABC, object))
    return any(
        callable(member) and name not in ("__init__", "initialize_kv_cache")
        for kind in own
        if not is_runners_own(kind)
        for name, member in vars(kind).items()
    )


def is_runners_own(kind: type) -> bool:
    return kind.__module__.startswith("vllm.v1.worker.gpu.")
