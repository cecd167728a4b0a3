"""Which graphs a step may take when one of its prompts has an image or a sound.

Some models, such as Qwen3-VL, hand media to their forward pass in attributes, and clear them there
in Python. A graph of that whole pass leaves the Python out, so an image would be lost, or would
stay for later requests. The proof has only text, and cannot show this.
"""

from typing import TYPE_CHECKING

from vllm.config import CUDAGraphMode

from vllm_cc.engine.graphs import seams

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner


def fullest_graph_for_media(runner: "GPUModelRunner", is_breakable: bool) -> CUDAGraphMode:
    if runner.encoder_cache is None:
        return CUDAGraphMode.FULL
    if not is_breakable:
        return CUDAGraphMode.PIECEWISE  # torch.compile's pieces begin below that Python.
    was_written_for_it = seams.BREAKABLE_BY_DEFAULT.get()(runner.vllm_config)
    has_deepstack = getattr(runner.model, "deepstack_num_level", 0) > 0
    if has_deepstack or not was_written_for_it:
        return CUDAGraphMode.NONE
    # Where an image's tokens attend to each other, the mask is planned on the host.
    return CUDAGraphMode.PIECEWISE if runner.model_config.is_mm_prefix_lm else CUDAGraphMode.FULL


def has_media(runner: "GPUModelRunner", batch: "BatchReqState") -> bool:
    if runner.encoder_cache is None:
        return False
    prompts = (batch.req_ids[row] for row in batch.is_prefilling_np.nonzero()[0])
    return any(runner.encoder_cache.mm_features.get(name) for name in prompts)
