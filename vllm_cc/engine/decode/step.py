"""One runner's step: hold the uploads from its start, and send them before the first kernel."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cc.engine.decode.path import DecodePath
from vllm_cc.policy.plan import Decision
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_VLLM_RUNNER_CODE = "vllm.v1.worker.gpu."


class Step:
    def __init__(self, runner: "GPUModelRunner", path: DecodePath) -> None:
        self.path = path
        self._runner = runner
        path.hooks.bind(runner)
        path.hooks.around("load_model", self._load_model)
        path.hooks.around("execute_model", self._execute_model)
        path.hooks.around("prepare_inputs", self._prepare_inputs)
        path.hooks.around("shutdown", self._shutdown)

    def _load_model(self, original: Callable[..., None], *args: object, **named: object) -> None:
        original(*args, **named)
        path = self.path
        if Switch.PACKED_UPLOADS not in path.switches:
            return
        if path.indices is not None and not path.indices.may_wait:
            reason = "prepare_inputs is not the version that we have read"
            path.decisions.append(Decision("batch indices", "sent one by one", reason))
        if (foreign := self._foreign_part()) is not None:
            path.hooks.around("add_requests", self._add_requests_unheld)
            reason = f"{foreign} may read them through a tensor that it kept"
            path.decisions.append(Decision("new requests' uploads", "sent one by one", reason))

    def _foreign_part(self) -> str | None:
        """A part of add_requests that is not vLLM's runner's own, such as a custom processor."""
        runner = self._runner
        # A pooling model has no sampler, and a diffusion model has one of its own.
        processors = getattr(runner.sampler, "logits_processors", ())
        for part in (runner.model_state, runner.speculator, runner.sampler, *processors):
            for name in ("add_request", "apply_staged_writes"):
                method = getattr(part, name, None)
                if method is not None and not method.__module__.startswith(_VLLM_RUNNER_CODE):
                    return type(part).__name__
        return None

    def _execute_model(
        self,
        original: Callable[..., object],
        scheduler_output: "SchedulerOutput",
        intermediate_tensors: object = None,
        dummy_run: bool = False,
        *rest: object,
        **named: object,
    ) -> object:
        path = self.path
        if path.drain is not None:
            path.drain.raise_if_failed()
        if not dummy_run:
            path.steps += scheduler_output.total_num_scheduled_tokens > 0
            if path.uploader is not None:
                path.uploader.hold()
        try:
            return original(scheduler_output, intermediate_tensors, dummy_run, *rest, **named)
        finally:
            if path.uploader is not None:
                path.uploader.release()

    def _add_requests_unheld(self, original: Callable[..., None], scheduler_output: object) -> None:
        assert self.path.uploader is not None
        self.path.uploader.release()
        original(scheduler_output)
        self.path.uploader.hold()

    def _prepare_inputs(
        self, original: Callable[..., object], *args: object, **named: object
    ) -> object:
        input_batch = original(*args, **named)
        if self.path.uploader is not None:
            # From here on, kernels reach the block tables through stored pointers.
            self.path.uploader.release()
        return input_batch

    def _shutdown(self, original: Callable[..., None]) -> None:
        if self.path.drain is not None:
            self.path.drain.close()
        original()
