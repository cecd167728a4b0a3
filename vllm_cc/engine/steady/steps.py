"""Starts whole steps on one runner: sets their memory aside, proves them, and turns them on."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import supports_realtime
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_cc.bridge.port import Port
from vllm_cc.bridge.tape.capture import Capture
from vllm_cc.engine.decode.path import DecodePath
from vllm_cc.engine.decode.seams import STOP_RUNNER
from vllm_cc.engine.graphs.eligibility import predict
from vllm_cc.engine.proving.models import is_runners_own, takes_part_in_steps
from vllm_cc.engine.proving.ranks import await_peers_failure
from vllm_cc.engine.proving.seams import CAPTURE
from vllm_cc.engine.runner import RunnerHooks
from vllm_cc.engine.steady import seams
from vllm_cc.engine.steady.player import Player, describe
from vllm_cc.engine.steady.proof import disprove
from vllm_cc.policy.plan import Decision
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = init_logger("vllm.cc")

# A step's logits, their copy in float32, and what the sampler makes of those.
_BYTES_PER_LOGIT = 10
_MOST_BYTES = 512 << 20
_SHARE_OF_KV_CACHE = 0.02


class SteadySteps:
    def __init__(self, hooks: RunnerHooks, path: DecodePath) -> None:
        self._hooks, self._path = hooks, path
        self._player: Player | None = None
        self._memory_bytes = 0
        if not seams.WHOLE_STEPS.check():
            self._decide("off", f"this vLLM has changed {seams.WHOLE_STEPS.misfit()}")
            return
        for method, wrapper in (
            ("execute_model", Player.execute_model),
            (seams.GATHER_BATCH.name, Player.gather_batch),
            (seams.SAMPLE.name, Player.sample_tokens),
        ):
            hooks.around(method, self._once_on(wrapper))
        hooks.around(CAPTURE.name, self._capture_model)
        hooks.around(seams.SHORTEN.name, self._update_max_model_len)
        hooks.around(STOP_RUNNER.name, self._shutdown)
        hooks.reporters.append(self._add_entries)

    def set_memory_aside(self, original: Callable[[], int]) -> int:
        """Wraps the worker's count of the bytes that are left for the KV cache."""
        available, runner = original(), self._hooks.runner
        if not self._may_start():
            return available
        logits = runner.max_num_reqs * runner.decode_query_len
        self._memory_bytes = min(_MOST_BYTES, logits * runner.vocab_size * _BYTES_PER_LOGIT)
        if runner.cache_config.kv_cache_memory_bytes:
            return available
        self._memory_bytes = max(0, min(self._memory_bytes, int(available * _SHARE_OF_KV_CACHE)))
        return available - self._memory_bytes

    def _may_start(self) -> bool:
        rows = predict(self._hooks.vllm_config, self._hooks.switches)
        return any(row.setting == Switch.WHOLE_STEPS and row.value != "off" for row in rows)

    def _once_on(self, wrapper: Callable[..., object]) -> Callable[..., object]:
        def wrapped(original: Callable[..., object], *args: object, **named: object) -> object:
            if self._player is None:
                return original(*args, **named)
            return wrapper(self._player, original, *args, **named)

        return wrapped

    def _capture_model(self, original: Callable[..., int], *, profile_only: bool = False) -> int:
        self._player = None
        graph_bytes = original(profile_only=profile_only)
        if not profile_only and Switch.WHOLE_STEPS in self._hooks.switches:
            self.start()
        return graph_bytes

    def start(self) -> None:
        runner, started = self._hooks.runner, time.perf_counter()
        most_logits = self._memory_bytes // (runner.vocab_size * _BYTES_PER_LOGIT)
        fault = _foreign_part(runner) or _host_planner(runner)
        try:
            if fault is None:
                self._player = Player(self._path, open_capture(self._path.port, self._memory_bytes))
                fault = disprove(runner, self._player)
        except Exception as error:
            logger.debug("The proof of whole steps raised.", exc_info=True)
            fault = describe(error)
            await_peers_failure(Switch.WHOLE_STEPS, fault)
        requests = min(runner.max_num_reqs, most_logits // runner.decode_query_len)
        if fault or not requests or self._player is None:
            self._player = None
            self._decide("off", fault or "the KV cache is too small to lend it memory")
            return
        self._player.most_logits, self._player.replays = most_logits, 0
        seconds = time.perf_counter() - started
        self._decide(
            "on",
            f"for up to {requests} requests; replays passed their proof ({seconds:.1f} s)",
        )

    def _update_max_model_len(self, original: Callable[[int], None], max_model_len: int) -> None:
        original(max_model_len)
        if self._player is not None:
            self._player.forget()

    def _shutdown(self, original: Callable[..., None]) -> None:
        """The tapes hold vLLM's graphs, which must be gone before NCCL can close."""
        self._player = None
        original()

    def _decide(self, value: str, reason: str) -> None:
        self._hooks.decide(Decision(Switch.WHOLE_STEPS.value, value, reason))
        if value == "off":
            self._hooks.fallbacks.add(Switch.WHOLE_STEPS.value)

    def _add_entries(self, report: dict[str, Any]) -> None:
        if self._player is not None:
            report |= {"replayed_steps": self._player.replays, "tapes": len(self._player.shelf)}


def open_capture(port: Port, reserved_bytes: int) -> Capture:
    from vllm_cc.bridge.tape.cuda_capture import CudaCapture

    return CudaCapture(port, reserved_bytes)


def _foreign_part(runner: "GPUModelRunner") -> str | None:
    """A part that may decide on the host, by rules that the proof's few requests would not meet."""
    foreign = [runner.sampler]
    if type(runner.sampler) is Sampler:
        foreign = [p for p in runner.sampler.logits_processors if not is_runners_own(type(p))]
    if runner.speculator is not None and not isinstance(runner.speculator, seams.DRAFTER.get()):
        foreign.append(runner.speculator)
    if supports_realtime(runner.model):
        foreign.append(runner.model)
    if takes_part_in_steps(type(runner.model_state)):
        foreign.append(runner.model_state)
    return (
        f"{type(foreign[0]).__name__} may have work for the host in every step" if foreign else None
    )


def _host_planner(runner: "GPUModelRunner") -> str | None:
    """The proof would find this too, but could not say what to do about it."""
    builders = (b for groups in runner.attn_groups for g in groups for b in g.metadata_builders)
    if all(getattr(builder, "use_trtllm_decode_attention", True) for builder in builders):
        return None
    return (
        "FlashInfer plans each decode on the host, since it is not using TensorRT-LLM's kernels; "
        "without a network they need the package flashinfer-cubin"
    )
