"""Reads how the user set KV offload up, and writes the plan's choices into vLLM's arguments."""

import copy
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.config import KVTransferConfig

from vllm_cc.engine.offload import seams
from vllm_cc.engine.offload.repairs import offers_last_window_only
from vllm_cc.errors import CcError
from vllm_cc.host.memory import available_memory
from vllm_cc.policy import offload
from vllm_cc.policy.plan import Plan, store_every_state
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig

_CONNECTOR = "OffloadingConnector"


def read_offload(args: "EngineArgs", failure_policy: str | None) -> offload.Offload | None:
    transfer = _transfer_config(args)
    if args.kv_offloading_size is None:
        offloads = transfer is not None and transfer.kv_connector == _CONNECTOR
    elif not args.kv_offloading_size > 0:
        raise CcError(f"--kv-offloading-size is in GiB, above 0, not {args.kv_offloading_size}")
    else:
        offloads = args.kv_offloading_backend == "native" and not envs.VLLM_USE_SIMPLE_KV_OFFLOAD
    if not offloads:
        return None
    options = transfer.kv_connector_extra_config if transfer else {}
    # `fail` is vLLM's default, so finding it here does not show that the user chose it.
    if transfer is not None and transfer.kv_load_failure_policy == "recompute":
        failure_policy = "recompute"
    moved = next((seam for seam in seams.IN_OFFLOAD if seam.misfit()), None)
    return offload.Offload(
        spec=options.get("spec_name", offload.CPU_SPEC),
        store_threshold=options.get(offload.THRESHOLD),
        failure_policy=failure_policy,
        misfit=f"this vLLM has another {moved.name}" if moved else None,
    )


def changed_transfer_config(args: "EngineArgs", changes: dict[str, Any]) -> KVTransferConfig:
    transfer = copy.deepcopy(_transfer_config(args)) or KVTransferConfig()
    for name, value in changes.items():
        if name == offload.FAILURE_POLICY:
            setattr(transfer, name, value)
        else:
            transfer.kv_connector_extra_config[name] = value
    return transfer


def settle_threshold(plan: Plan, vllm_config: "VllmConfig") -> None:
    """vLLM tells whether a model has Mamba layers or windows only once it has made its config."""
    model = vllm_config.model_config
    filters_by_stock = offload.THRESHOLD in plan.offload and Switch.KV_ROUTE not in plan.switches
    if not filters_by_stock:
        return
    has_windows = model.get_sliding_window() and offers_last_window_only(vllm_config)
    if has_windows or model.is_hybrid or model.is_attention_free:
        store_every_state(plan)
        options = vllm_config.kv_transfer_config.kv_connector_extra_config
        options[offload.THRESHOLD] = plan.offload[offload.THRESHOLD]


def require_room(vllm_config: "VllmConfig", gpus_here: int) -> None:
    """Before any rank has taken its share."""
    transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
    if transfer is None or transfer.kv_connector != _CONNECTOR:
        return
    options = transfer.kv_connector_extra_config
    ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
    if parallel.use_ray:
        # vLLM then counts every rank as local.
        ranks = min(ranks, gpus_here or ranks)
    needed = float(options.get("cpu_bytes_to_use") or 0) * ranks / parallel.world_size
    in_dev_shm = options.get("spec_name") != offload.OUR_SPEC
    offload.require_room(needed, available_memory(shared=in_dev_shm))


def _transfer_config(args: "EngineArgs") -> KVTransferConfig | None:
    given = args.kv_transfer_config
    return KVTransferConfig(**given) if isinstance(given, dict) else given
