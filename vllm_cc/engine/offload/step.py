"""What KV offload does around each of a runner's steps, and what it reports."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from vllm_cc.bridge.kv.mover import Mover
from vllm_cc.bridge.tally import Tally
from vllm_cc.engine.offload import seams
from vllm_cc.engine.offload.idling import Idling
from vllm_cc.engine.offload.repairs import flush_before_overwrite
from vllm_cc.engine.runner import RunnerHooks

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class OffloadStep:
    def __init__(self, hooks: RunnerHooks) -> None:
        # Our route's worker sets it, once there is a KV cache. Stock's route leaves it None.
        self.mover: Mover | None = None
        self._idling = Idling(hooks.vllm_config)
        hooks.around("execute_model", self._execute_model)
        hooks.around(seams.SAMPLE.name, self._launch)
        hooks.reporters.append(self._add_entries)

    def _execute_model(
        self,
        original: Callable[..., object],
        scheduler_output: "SchedulerOutput",
        *rest: object,
        **named: object,
    ) -> object:
        flush_before_overwrite(scheduler_output)
        self._idling.before(scheduler_output, self.mover)
        if not scheduler_output.total_num_scheduled_tokens:
            return original(scheduler_output, *rest, **named)
        return self._launch(original, scheduler_output, *rest, **named)

    def end_transfers_first(self, original: Callable[[], None]) -> None:
        """Wraps vLLM's wait for the GPU, which can't see slices that are queued on the host."""
        if self.mover is not None:
            self.mover.wait_for_all()
        original()

    def _launch(self, original: Callable[..., object], *args: object, **named: object) -> object:
        with self.mover.channel.launching() if self.mover else nullcontext():
            return original(*args, **named)

    def _add_entries(self, report: dict[str, Any]) -> None:
        if (mover := self.mover) is not None:
            report["kv"] = dict(mover.totals)
            report["upload"] = asdict(Tally(**report["upload"]) + mover.channel.uploads)
            report["download"] = asdict(Tally(**report["download"]) + mover.channel.downloads)
