"""The one object for each model runner on which features register."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from vllm_cc.policy.plan import Decision, Plan
from vllm_cc.policy.switches import Switch, in_order

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

Part = TypeVar("Part")

_ATTRIBUTE = "_vllm_cc_hooks"
_running: ContextVar["RunnerHooks | None"] = ContextVar("vllm_cc_runner", default=None)


class RunnerHooks:
    runner: "GPUModelRunner"

    def __init__(self, plan: Plan, vllm_config: "VllmConfig") -> None:
        self.plan = plan
        self.vllm_config = vllm_config
        # The plan's switches, less those that this worker has had to turn off.
        self.switches = set(plan.switches)
        self.decisions: list[Decision] = []
        # Fast paths that this engine should have had, and lost.
        self.fallbacks: set[str] = set()
        # Each adds its entries to the report that the plan's log and /metrics are made from.
        self.reporters: list[Callable[[dict[str, Any]], None]] = []
        self._parts: dict[type, Any] = {}

    def bind(self, runner: "GPUModelRunner") -> None:
        self.runner = runner
        setattr(runner, _ATTRIBUTE, self)

    def add(self, part: Part) -> Part:
        self._parts[type(part)] = part
        return part

    def find(self, kind: type[Part]) -> Part | None:
        return self._parts.get(kind)

    def around(
        self, method: str, wrapper: Callable[..., object] | None = None, of: object = None
    ) -> None:
        """Wraps a method of the runner, or of `of`. `running_part` works during its calls.

        `wrapper` gets the original before the call's arguments. The last one added runs first.
        """
        owner = self.runner if of is None else of
        original = getattr(owner, method)

        def wrapped(*args: object, **named: object) -> object:
            token = _running.set(self)
            try:
                return wrapper(original, *args, **named) if wrapper else original(*args, **named)
            finally:
                _running.reset(token)

        setattr(owner, method, wrapped)

    def decide(self, row: Decision) -> None:
        """Replaces any earlier row for that setting. A row that is `off` turns its switch off."""
        self.decisions[:] = [*(old for old in self.decisions if old.setting != row.setting), row]
        if row.value == "off":
            self.switches.discard(Switch(row.setting))

    def report(self) -> dict[str, Any]:
        report = {
            "planned": [switch.value for switch in in_order(self.plan.switches)],
            "switches": ",".join(in_order(frozenset(self.switches))) or "none",
            "decisions": [list(decision) for decision in self.decisions],
            "fallbacks": sorted(self.fallbacks),
            "kv": None,
            "replayed_steps": 0,
            "whole_mixed_steps": 0,
        }
        for add_entries in self.reporters:
            add_entries(report)
        return report


def hooks_of(runner: object) -> RunnerHooks | None:
    return getattr(runner, _ATTRIBUTE, None)


def running_part(kind: type[Part]) -> Part | None:
    """That part of the runner whose code is running now.

    Some of vLLM's names are wrapped for the whole process, which may hold several engines. This
    tells such a wrapper whose call it has, and gives None in an engine that has no plan.
    """
    hooks = _running.get()
    return hooks.find(kind) if hooks else None


def note_fallback(path: str) -> None:
    """Shows on /metrics that the runner whose code is running has lost that fast path."""
    if (hooks := _running.get()) is not None:
        hooks.fallbacks.add(path)


@contextmanager
def running(hooks: RunnerHooks | None) -> Iterator[None]:
    token = _running.set(hooks)
    try:
        yield
    finally:
        _running.reset(token)
