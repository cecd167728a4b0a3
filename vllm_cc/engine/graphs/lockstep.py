"""Data-parallel engines that share their experts, and so take every step together.

vLLM asks each engine for a graph twice: for its own batch, and then for the most tokens that any
has. NCCL needs all to replay the same capture. So the second answer must follow from the tokens
alone, and an engine that could not follow first answers "no graph", which vLLM then applies to all.
An engine with no work replays the graph on a dummy batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

PLAIN_EXCHANGE, OTHER_EXCHANGE = "allgather_reducescatter", "this all-to-all back end"


def in_lockstep(config: "VllmConfig") -> bool:
    """Without experts, vLLM runs each engine that it starts itself as if it were the only one."""
    parallel = config.parallel_config
    is_under_torchrun = parallel.distributed_executor_backend == "external_launcher"
    return parallel.data_parallel_size > 1 and (config.model_config.is_moe or is_under_torchrun)


def unchecked(config: "VllmConfig") -> dict[str, bool]:
    """What rules out our graphs in lockstep, and whether this engine has it."""
    if not in_lockstep(config):
        return {}
    parallel = config.parallel_config
    return {
        OTHER_EXCHANGE: parallel.all2all_backend != PLAIN_EXCHANGE,
        "a changing set of engines": parallel.enable_elastic_ep or parallel.enable_fault_tolerance,
        # It chooses its kernels on the host, by each engine's own batch.
        "sparse MLA in lockstep": "index_topk" in config.model_config.hf_text_config.to_dict(),
    }


@contextmanager
def taking_turns(runner: "GPUModelRunner") -> Iterator[None]:
    """Around one step of a proof: half of the engines take it while the others idle, and back."""
    config = runner.vllm_config
    if not in_lockstep(config):
        yield
    elif config.parallel_config.data_parallel_rank % 2:
        _idle(runner)
        yield
    else:
        yield
        _idle(runner)


def _idle(runner: "GPUModelRunner") -> None:
    runner._dummy_run(runner.decode_query_len, uniform_decode=True, num_active_loras=0)
    runner.kv_connector.set_disabled(True)  # A dummy run ends by turning it on.
