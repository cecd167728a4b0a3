"""Decides what --cc-aware changes, and records why."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_cc import __version__
from vllm_cc.errors import CcError
from vllm_cc.host.cc import CcState
from vllm_cc.policy import collectives
from vllm_cc.policy.flashinfer_features import SAFE_TIMER, TIMER_VARIABLE
from vllm_cc.policy.offload import OUR_SPEC, THRESHOLD, Offload, choose_offload
from vllm_cc.policy.pool import LOAD_FORMAT
from vllm_cc.policy.settings import DEFAULT_READY_TIMEOUT_S, Settings, parse_bool, read_variable
from vllm_cc.policy.switches import GRAPH_MODES, INTENTS, Switch, in_order

_YOURS = "you set it, and that wins"
_AUTOTUNE = "FlashInfer autotune"
_GRAPH_MODE_OF = {Switch.FULL_GRAPHS: "FULL", Switch.PIECEWISE: "PIECEWISE"}
# Each of these has a row of its own, which says more than that it is on.
_EXPLAINED_APART = GRAPH_MODES | {
    Switch.WIDE_GRAPHS,
    Switch.WHOLE_STEPS,
    Switch.ONE_DOWNLOADER,
    Switch.SYNC,
    Switch.POOL_LOADER,
    Switch.KV_ROUTE,
}


class Decision(NamedTuple):
    setting: str
    value: str
    reason: str


@dataclass(frozen=True)
class UserChoices:
    """The options of vLLM's that the plan has a view on. None where the user gave none."""

    async_scheduling: bool | None = None
    cudagraph_mode: str | None = None
    offload: Offload | None = None
    parallelism: collectives.Parallelism = field(default_factory=collectives.Parallelism)
    environ: Mapping[str, str] = field(default_factory=dict)
    sets_graph_sizes: bool = False
    flashinfer_autotune: bool | None = None


@dataclass
class Plan:
    mode: str
    forced: bool
    switches: frozenset[Switch]
    drain_timeout_s: float
    ready_timeout_s: float = DEFAULT_READY_TIMEOUT_S
    version: str = __version__
    # What to change in vLLM's own settings; None leaves one alone.
    async_scheduling: bool | None = None
    cudagraph_mode: str | None = None
    load_format: str | None = None
    offload: dict[str, Any] = field(default_factory=dict)
    collectives: dict[str, bool | str] = field(default_factory=dict)
    environ: dict[str, str] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    # False turns FlashInfer's autotuner off.
    flashinfer_autotune: bool | None = None
    # Each worker must see that the autotuner has its safe clock.
    checks_tuning_clock: bool = False
    # Each worker must find its GPU confidential.
    required: bool = False
    # A worker may be unable to map another's GPU memory.
    lacks_peer_memory: bool = False

    def note(self, setting: str, value: object, reason: str) -> None:
        self.decisions.append(Decision(setting, str(value), reason))

    def to_dict(self) -> dict[str, Any]:
        """Plain data, so that a worker without this package can still unpickle its config."""
        return vars(self) | {
            "switches": [switch.value for switch in in_order(self.switches)],
            "decisions": [list(decision) for decision in self.decisions],
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Plan":
        typed = {
            "switches": frozenset(map(Switch, data["switches"])),
            "decisions": [Decision(*row) for row in data["decisions"]],
        }
        return cls(**{**data, **typed})


def applies(settings: Settings, cc: CcState) -> bool:
    # A requirement travels in the plan, because the workers may be on other hosts than this.
    return settings.aware and (cc.serialized or settings.forced or settings.required)


def make_plan(settings: Settings, cc: CcState, user: UserChoices) -> Plan | None:
    """None means that nothing is to change."""
    if not applies(settings, cc):
        return None
    plan = Plan(cc.mode.value, settings.forced, settings.variant.switches, settings.drain_timeout_s)
    plan.ready_timeout_s, plan.required = settings.ready_timeout_s, settings.required
    forced = "; the plan is in force by --cc-mode on" * settings.forced
    plan.note("CC mode", cc.mode, cc.reason + forced)
    if plan.required:
        plan.note("confidential GPUs", "required", "by the driver's word, which is not attestation")
    _choose_graphs(plan, user)
    for switch in in_order(plan.switches - _EXPLAINED_APART):
        plan.note(switch, "on", INTENTS[switch])
    if Switch.DRAIN in plan.switches:
        plan.note("drain timeout", f"{plan.drain_timeout_s:g} s", "a later download is fatal")
    _choose_downloader(plan, user)
    _choose_scheduling(plan, user, settings.variant.from_default)
    _choose_offload(plan, user)
    _choose_collectives(plan, cc, user)
    _choose_autotune(plan, user)
    _choose_variables(plan, user)
    return plan


def choose_loader(plan: Plan, load_format: str, is_given: bool, obstacle: str | None) -> None:
    """Once vLLM has resolved `auto`, which it does by where the model lies."""
    if Switch.POOL_LOADER not in plan.switches:
        return
    if is_given:
        reason = _YOURS
    elif load_format != "auto":
        reason = "vLLM chose it for this model"
    elif obstacle is not None:
        reason = obstacle
    else:
        plan.load_format = load_format = LOAD_FORMAT
        reason = INTENTS[Switch.POOL_LOADER]
    if load_format != LOAD_FORMAT:
        plan.switches -= {Switch.POOL_LOADER}
    plan.note("load format", load_format, reason)


def store_every_state(plan: Plan) -> None:
    plan.offload[THRESHOLD] = 1
    reason = "with a higher one, stock's route would miss Mamba states and sliding windows"
    row = Decision(THRESHOLD, "1", reason)
    plan.decisions = [row if old.setting == THRESHOLD else old for old in plan.decisions]


def format_table(decisions: Iterable[Decision]) -> str:
    rows = [Decision("setting", "value", "reason"), *decisions]
    left, middle = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"  {r.setting:{left}}  {r.value:{middle}}  {r.reason}" for r in rows)


def _choose_graphs(plan: Plan, user: UserChoices) -> None:
    for switch in plan.switches & GRAPH_MODES:
        if user.cudagraph_mode is not None:
            plan.switches -= {switch}
            plan.note("cudagraph_mode", user.cudagraph_mode, f"{_YOURS} over {switch}")
        elif switch in _GRAPH_MODE_OF:
            plan.cudagraph_mode = _GRAPH_MODE_OF[switch]
            plan.note("cudagraph_mode", plan.cudagraph_mode, f"the {switch} switch")
    if Switch.MIXED_GRAPHS not in plan.switches:
        plan.switches -= {Switch.WIDE_GRAPHS}
    elif Switch.WIDE_GRAPHS in plan.switches and user.sets_graph_sizes:
        plan.switches -= {Switch.WIDE_GRAPHS}
        plan.note(Switch.WIDE_GRAPHS, "off", "you set the graphs' sizes, and that wins")


def _choose_downloader(plan: Plan, user: UserChoices) -> None:
    """Only the default kind of download can be left to one rank."""
    needed = {Switch.DRAIN, Switch.PACKED_DOWNLOAD}
    is_default_kind = needed <= plan.switches and Switch.PINNED_OUTPUTS not in plan.switches
    if Switch.ONE_DOWNLOADER in plan.switches and not is_default_kind:
        plan.switches -= {Switch.ONE_DOWNLOADER}
        if user.parallelism.tensor_parallel_size > 1:
            plan.note(Switch.ONE_DOWNLOADER, "off", "it needs v10c and packed-download, without v4")


def _choose_scheduling(plan: Plan, user: UserChoices, ours_to_choose: bool) -> None:
    drained = bool(plan.switches & {Switch.DRAIN, Switch.STAGING})
    if user.async_scheduling is not None:
        if user.async_scheduling:
            plan.switches -= {Switch.SYNC}
        plan.note("scheduling", "async" if user.async_scheduling else "sync", _YOURS)
    elif Switch.SYNC in plan.switches or (ours_to_choose and not drained):
        reason = "the sync switch" if Switch.SYNC in plan.switches else "no drain, so no overlap"
        plan.switches |= {Switch.SYNC}
        plan.async_scheduling = False
        plan.note("scheduling", "sync", reason)
    else:
        # Never True: vLLM must stay free to turn it off for what can't overlap.
        reason = "the drain keeps the overlap alive" if drained else "the variant has no sync"
        plan.note("scheduling", "async where vLLM can", reason)


def _choose_offload(plan: Plan, user: UserChoices) -> None:
    if user.offload is not None:
        wants_route = Switch.KV_ROUTE in plan.switches
        for choice in choose_offload(user.offload, wants_route, plan.drain_timeout_s):
            plan.offload |= choice.changes
            plan.note(choice.setting, choice.value, choice.reason or _YOURS)
    if plan.offload.get("spec_name") != OUR_SPEC:
        plan.switches -= {Switch.KV_ROUTE}


def _choose_collectives(plan: Plan, cc: CcState, user: UserChoices) -> None:
    plan.lacks_peer_memory = collectives.peer_memory_obstacle(cc) is not None
    for setting, value, reason in collectives.choose_collectives(
        cc, user.parallelism, user.environ
    ):
        if value is None:
            shown = "vLLM's choice"
        elif setting == collectives.PIPELINE_TRANSPORT:
            shown = plan.environ[setting] = str(value)
        elif setting in (collectives.SYMMETRIC_MEMORY, collectives.FLASHINFER):
            shown = plan.environ[setting] = "1" if value else "0"
        else:
            plan.collectives[setting] = value
            shown = value if isinstance(value, str) else "on" if value else "off"
        plan.note(setting, shown, reason or _YOURS)


def _choose_autotune(plan: Plan, user: UserChoices) -> None:
    """Its safe clock is a kernel that is built at start-up. If that fails, it uses event times."""
    if user.flashinfer_autotune is not None:
        plan.note(_AUTOTUNE, "on" if user.flashinfer_autotune else "off", _YOURS)
    elif user.environ.get(TIMER_VARIABLE, "").lower() == SAFE_TIMER:
        plan.checks_tuning_clock = True
        plan.note(_AUTOTUNE, "vLLM's choice", "you chose its safe clock, which each worker checks")
    else:
        plan.flashinfer_autotune = False
        reason = f"it may tune by wrong times; {TIMER_VARIABLE}={SAFE_TIMER} brings it back"
        plan.note(_AUTOTUNE, "off", reason)


def _choose_variables(plan: Plan, user: UserChoices) -> None:
    if read_variable(user.environ, "VLLM_CONFIDENTIAL_COMPUTE", parse_bool) is False:
        raise CcError(
            "VLLM_CONFIDENTIAL_COMPUTE=0 contradicts --cc-aware: it keeps UVA on, which gives "
            "wrong tokens under CC. Unset it, or pass --no-cc-aware."
        )
    for name, reason in (
        ("VLLM_CONFIDENTIAL_COMPUTE", "UVA off: kernels can't read host memory"),
        (
            "FLASHINFER_CONFIDENTIAL_COMPUTE",
            "so that it agrees where NVML fails or the mode is forced",
        ),
        ("VLLM_NO_USAGE_STATS", "a confidential server reports to nobody"),
    ):
        declined = read_variable(user.environ, name, parse_bool) is False
        # Always 1 or 0: their readers take `true` for off, or refuse it.
        plan.environ[name] = "0" if declined else "1"
        plan.note(name, plan.environ[name], _YOURS if declined else reason)
