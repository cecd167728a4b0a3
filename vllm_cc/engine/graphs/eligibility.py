"""Which of our kinds of graph an engine gets, and why not. It needs no GPU."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform

from vllm_cc.engine.graphs import lockstep, seams
from vllm_cc.engine.graphs.attention import Attention
from vllm_cc.engine.graphs.wide import own_sizes, sizes_for
from vllm_cc.policy.plan import Decision
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

UNSETTLED = "on the GPU"
_IF_PROVED = "if it passes its proof at start-up"
_LATENT_TOKENS = 512
_SPECULATION = ("draft_model", "mtp", "eagle", "eagle3")
GRAPH_SWITCHES = (Switch.MIXED_GRAPHS, Switch.WIDE_GRAPHS, Switch.WHOLE_STEPS)
_DEFAULT_TRANSFERS = (Switch.PACKED_UPLOADS, Switch.DRAIN, Switch.PACKED_DOWNLOAD)
_FLAGS = {
    "eager mode": "--enforce-eager",
    "this kind of speculation": "--speculative-config",
    "this KV connector": "--kv-transfer-config",
    "fast prefill": "--kv-sharing-fast-prefill",
    "pipeline parallelism": "--pipeline-parallel-size",
    "data parallelism in lockstep": "--data-parallel-size",
    "sparse MLA in lockstep": "--data-parallel-size",
    "expert load balancing": "--enable-eplb",
    "batch-sharded sampling": "--enable-batch-sharded-sampling",
    "LoRA": "--enable-lora",
    "weight prefetching": "--offload-group-size",
    "a custom logits processor": "--logits-processors",
    "a model's specialized decode": "--monokernel",
    "prompt embedding": "--enable-prompt-embeds",
    "trace replay": "--enable-trace-replay",
    "returning sampling masks": "--return-sampling-mask",
}


@dataclass(frozen=True)
class Loaded:
    """What only a worker knows, once it has built the model and its attention."""

    graph_mode: CUDAGraphMode
    attention: Attention = field(default_factory=Attention)
    # The model's own class, if that has a part in the runner's step.
    own_part: str | None = None
    # Why a switch's seams do not fit this vLLM.
    misfits: Mapping[Switch, str] = field(default_factory=dict)


def predict(
    vllm_config: "VllmConfig", switches: Set[Switch], loaded: Loaded | None = None
) -> list[Decision]:
    """A row for each of those switches that is about graphs: `on`, `off`, or UNSETTLED."""
    if reason := seams.changed(seams.ELIGIBILITY):
        return [Decision(s.value, "off", reason) for s in GRAPH_SWITCHES if s in switches]
    mode = loaded.graph_mode if loaded else vllm_config.compilation_config.cudagraph_mode
    attention = loaded.attention if loaded else _foresee_attention(vllm_config)
    against_both = _against_mixed(vllm_config, mode, loaded.own_part if loaded else None)
    own, wider = own_sizes(vllm_config), [] if against_both else sizes_for(vllm_config)
    enough = f"vLLM's own graphs, of up to {max(own, default=0)} tokens, are wide enough"
    obstacles = {
        Switch.MIXED_GRAPHS: against_both or attention.obstacle or _lack(attention, switches),
        Switch.WIDE_GRAPHS: against_both or (None if wider else enough),
        Switch.WHOLE_STEPS: _against_whole_steps(vllm_config, mode, switches),
    }
    for switch, misfit in (loaded.misfits if loaded else {}).items():
        obstacles[switch] = obstacles[switch] or f"{seams.MISFIT} {misfit}"
    is_wide = Switch.WIDE_GRAPHS in switches and not obstacles[Switch.WIDE_GRAPHS]
    widest = max([0, *own, *wider * is_wide])
    whole = min(widest, attention.most_tokens or widest)
    is_whole = Switch.MIXED_GRAPHS in switches and not obstacles[Switch.MIXED_GRAPHS]
    gains = {
        Switch.MIXED_GRAPHS: f"a mixed step of up to {whole} tokens is one graph",
        Switch.WIDE_GRAPHS: f"steps of up to {widest} tokens get graphs"
        + ("" if is_whole and whole == widest else ", in pieces"),
    }

    def row(switch: Switch, obstacle: str | None) -> Decision:
        if obstacle:
            return Decision(switch.value, "off", obstacle)
        if switch is Switch.WHOLE_STEPS:
            return Decision(switch.value, UNSETTLED, f"on {_IF_PROVED}")
        if loaded is None:
            return Decision(switch.value, UNSETTLED, f"{gains[switch]}, {_IF_PROVED}")
        return Decision(switch.value, "on", gains[switch])

    return [row(switch, obstacle) for switch, obstacle in obstacles.items() if switch in switches]


def _against_mixed(config: "VllmConfig", mode: CUDAGraphMode, own_part: str | None) -> str | None:
    """What rules out both mixed and wide graphs."""
    if mode != CUDAGraphMode.FULL_AND_PIECEWISE:
        return f"vLLM chose cudagraph_mode {mode.name}" + _remedy(config, "eager mode")
    parallel = config.parallel_config
    unchecked = {
        "this kind of speculation": not _has_fixed_drafts_or_none(config.speculative_config),
        "this KV connector": _has_foreign_connector(config),
        "a model that is not a decoder alone": not _only_decodes(config),
        f"{own_part}, which has code of its own in the step": own_part,
        # vLLM captures it without its mask, and the proof's replies are too short to show that.
        "a window that slides only over the reply": config.model_config.rswa_window is not None,
        "fast prefill": config.cache_config.kv_sharing_fast_prefill,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        **lockstep.unchecked(config),
        "context parallelism": _splits_contexts(config),
        "microbatching": parallel.use_ubatching,
        "a model's specialized decode": config.kernel_config.monokernel,
    }
    found = next((what for what, is_used in unchecked.items() if is_used), None)
    return found and f"not checked with {found}" + _remedy(config, found)


def _lack(attention: Attention, switches: Set[Switch]) -> str | None:
    lacks_packet = attention.gdn and Switch.PACKED_UPLOADS not in switches
    return f"with GDN it needs {Switch.PACKED_UPLOADS}" if lacks_packet else None


def _against_whole_steps(
    config: "VllmConfig", mode: CUDAGraphMode, switches: Set[Switch]
) -> str | None:
    model, parallel = config.model_config, config.parallel_config
    speculation = config.speculative_config
    if not _only_decodes(config):
        return "it is for models that generate with a decoder alone"
    if mode.decode_mode() != CUDAGraphMode.FULL:
        reason = f"cudagraph_mode {mode.name} has no whole graph of the forward pass"
        return reason + _remedy(config, "eager mode")
    if missing := [switch for switch in _DEFAULT_TRANSFERS if switch not in switches]:
        return f"it needs {missing[0]}"
    host_work = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism in lockstep": lockstep.in_lockstep(config),
        "context parallelism": _splits_contexts(config),
        "microbatching": parallel.use_ubatching,
        "expert load balancing": parallel.enable_eplb,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "LoRA": config.lora_config is not None,
        "a varying number of drafts": speculation is not None and _varies(speculation),
        "this KV connector": _has_foreign_connector(config),
        "an encoder or output connector": config.ec_transfer_config is not None
        or config.aux_output_config.enabled,
        "weight prefetching": config.offload_config.prefetch.offload_group_size > 0,
        "a custom logits processor": model.logits_processors,
        "a model's specialized decode": config.kernel_config.monokernel,
        "watermarking": config.watermark_config is not None,
        "prompt embedding": model.enable_prompt_embeds,
        "trace replay": model.enable_trace_replay,
        "returning sampling masks": model.return_sampling_mask,
        "--cudagraph-metrics": config.observability_config.cudagraph_metrics,
    }
    found = next((what for what, is_used in host_work.items() if is_used), None)
    return found and f"{found} gives the host work of its own in every step" + _remedy(
        config, found
    )


def _foresee_attention(config: "VllmConfig") -> Attention:
    """What vLLM is likely to choose. The worker then looks at what it has."""
    model, chosen = config.model_config, config.attention_config.backend
    on_hopper = current_platform.is_device_capability_family(90)
    default = ("FLASH_ATTN" if on_hopper else "FLASHINFER") + "_MLA" * model.use_mla
    backend = default if chosen is None else chosen.name
    if model.is_hybrid and config.additional_config.get("gdn_prefill_backend") != "triton":
        reason = "a hybrid plans a prompt on the host, except GDN with --gdn-prefill-backend triton"
        return Attention(reason)
    if backend == "FLASH_ATTN_MLA":
        return Attention(most_tokens=_LATENT_TOKENS)
    if model.use_mla or backend == "FLASHINFER":
        others = "" if model.use_mla else "; FLASH_ATTN and TRITON_ATTN do not"
        return Attention(f"{backend} plans a mixed step on the host{others}")
    return Attention()


def _only_decodes(config: "VllmConfig") -> bool:
    model = config.model_config
    return model.runner_type == "generate" and not (model.is_diffusion or model.is_encoder_decoder)


def _remedy(config: "VllmConfig", obstacle: str) -> str:
    """Nothing for what comes with the model or the GPU."""
    if obstacle == lockstep.OTHER_EXCHANGE:
        return f"; it needs --all2all-backend {lockstep.PLAIN_EXCHANGE}"
    if obstacle not in _FLAGS or (
        obstacle == "eager mode" and not config.model_config.enforce_eager
    ):
        return ""
    return f"; it needs a server without {_FLAGS[obstacle]}"


def _has_foreign_connector(config: "VllmConfig") -> bool:
    """KV offload works between steps. Another connector may work between layers."""
    transfer = config.kv_transfer_config
    return transfer is not None and transfer.kv_connector != "OffloadingConnector"


def _splits_contexts(config: "VllmConfig") -> bool:
    parallel = config.parallel_config
    return max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1


def _has_fixed_drafts_or_none(speculation: "SpeculativeConfig | None") -> bool:
    return speculation is None or (speculation.method in _SPECULATION and not _varies(speculation))


def _varies(speculation: "SpeculativeConfig") -> bool:
    return bool(
        speculation.uses_dynamic_speculative_decoding() or speculation.enable_adaptive_verification
    )
