"""FlashInfer's features that need something that CC takes away."""

from functools import partial

from vllm_cc.policy.needs import Feature, Need, Outcome
from vllm_cc.policy.settings import parse_bool, read_variable

TIMER_VARIABLE, SAFE_TIMER = "FLASHINFER_AUTOTUNE_TIMER", "globaltimer"
_PCIE_ALL_REDUCE = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"
_feature = partial(Feature, library="flashinfer")

FEATURES = (
    _feature(
        "FlashInfer's MLA planner",
        Need.IS_PINNED,
        Outcome.REPAIRED,
        "It accepts its own pinned workspace.",
        "jit/attention/modules.py",
    ),
    _feature(
        "FlashInfer's autotuner",
        Need.EVENT_TIMING,
        Outcome.REPAIRED,
        f"The plan turns it off, unless {TIMER_VARIABLE}={SAFE_TIMER} or you turn it on.",
        "autotuner/ mla/_sparse_mla_sm120/ moe_ep/",
    ),
    _feature(
        _PCIE_ALL_REDUCE,
        Need.EVENT_TIMING,
        Outcome.WARNED,
        "It tunes itself by times that may be wrong, and PCIe is not for peers under CC. Unset it.",
        "comm/pcie_ipc_",
        lambda config, environ: (
            config.parallel_config.tensor_parallel_size > 1
            and read_variable(environ, _PCIE_ALL_REDUCE, parse_bool)
        ),
    ),
    _feature(
        "FlashInfer's mnnvl all-reduce",
        Need.MULTICAST,
        Outcome.REPAIRED,
        "The trtllm back end is chosen at once, and so gets a workspace of its own size.",
        "comm/allreduce.py comm/trtllm_mnnvl_ar.py",
    ),
    _feature(
        "FlashInfer's other mnnvl collectives, and kernels that fuse them",
        Need.MULTICAST,
        Outcome.FALLS_BACK,
        "vLLM finds no multicast, and takes the ordinary collectives.",
        "comm/mnnvl comm/tp_moe_finalize_rmsnorm.py "
        "cake_tp_moe_finalize_rmsnorm_backend/ gemm/kernels/",
    ),
)
