"""Makes vLLM's config with start-up's own code, and keeps what start-up would log or raise."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.usage.usage_lib import UsageContext

from vllm_cc.engine.cli.serve_arguments import parse_serve, require_model
from vllm_cc.engine.decode.replier import decide_downloader
from vllm_cc.engine.graphs.eligibility import predict
from vllm_cc.engine.rehearsal.launch import Request
from vllm_cc.engine.startup import config, preflight
from vllm_cc.engine.startup.flags import CONFIG_KEY
from vllm_cc.errors import CcError
from vllm_cc.host.findings import Finding, Level
from vllm_cc.host.kinds import KIND_VARIABLE
from vllm_cc.host.machine import Machine
from vllm_cc.policy.forecast import ON_THE_GPU, Forecast
from vllm_cc.policy.plan import Decision, Plan
from vllm_cc.policy.settings import VARIABLES, Settings, read_settings
from vllm_cc.policy.switches import Switch

# These describe the machine that makes the plan, so they say nothing of a named host.
_OF_THIS_MACHINE = {"openssl"}


def rehearse(request: Request) -> Forecast:
    rehearsal = _Rehearsal(request)
    forecast, token = rehearsal.forecast, config.STARTUP.set(rehearsal)
    try:
        with rehearsal.keeping_refusals():
            # First, because parsing loads our plugin, which wraps the next two calls.
            args = parse_serve(request.words)
            require_model(request.words)
            engine_args = AsyncEngineArgs.from_cli_args(args)
            rehearsal.assume_aware(engine_args)
            engine_args.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)
    finally:
        config.STARTUP.reset(token)
    if rehearsal.plan is not None:
        forecast.applies = True
        forecast.decisions = [*rehearsal.plan.decisions, *rehearsal.workers_rows]
    return forecast


class _Rehearsal(config.Startup):
    """It waits for nothing and goes on past a refusal, so that all are shown at once."""

    def __init__(self, request: Request) -> None:
        self.forecast = Forecast(request.host)
        self.plan: Plan | None = None
        self.workers_rows: list[Decision] = []
        self._machine = request.machine
        self._is_named = KIND_VARIABLE in os.environ

    def assume_aware(self, args: EngineArgs) -> None:
        given = args.additional_config.get(CONFIG_KEY, {})
        said_nothing = given.get("aware") is None and not os.environ.get(VARIABLES["aware"])
        if said_nothing and not read_settings(given, os.environ).aware:
            os.environ[VARIABLES["aware"]] = "1"
            self.warn("These arguments lack --cc-aware, which this plan assumes. Add it.")

    def read_host(self) -> Machine:
        return self._machine

    def admit_host(self, machine: Machine, args: EngineArgs, asked: Settings) -> Machine:
        self._keep(preflight.check_engine_host(machine, args, asked.required))
        return machine

    def note_plan(self, plan: Plan) -> None:
        self.plan = plan

    def judge(self, vllm_config: VllmConfig, machine: Machine) -> None:
        assert self.plan is not None
        with self.keeping_refusals():
            super().judge(vllm_config, machine)
        parallel = vllm_config.parallel_config
        for rank in range(parallel.local_world_size):
            self._keep(preflight.check_worker_host(machine, parallel, rank, self.plan.required))
        if Switch.PROBED_ROUTE in self.plan.switches:
            self.workers_rows.append(Decision("upload route", ON_THE_GPU, "each worker probes it"))
        self.workers_rows += decide_downloader(vllm_config, self.plan.switches)
        self.workers_rows += predict(vllm_config, self.plan.switches)

    def require_room(self, vllm_config: VllmConfig) -> None:
        if not self._is_named:
            super().require_room(vllm_config)

    def warn(self, warning: str) -> None:
        _add(self.forecast.warnings, warning)

    @contextmanager
    def keeping_refusals(self) -> Iterator[None]:
        try:
            yield
        except CcError as error:
            _add(self.forecast.refusals, *str(error).splitlines())
        except ValidationError as error:
            _add(self.forecast.refusals, *(f"vLLM: {cause['msg']}" for cause in error.errors()))
        # Whatever vLLM raises here would end the server too.
        except Exception as error:
            _add(self.forecast.refusals, f"vLLM raises {type(error).__name__}: {error}")

    def _keep(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if self._is_named and finding.check in _OF_THIS_MACHINE:
                continue
            if finding.level is Level.ERROR and not finding.transient:
                _add(self.forecast.refusals, str(finding))
            else:
                self.warn("Start-up would wait for this. " * finding.transient + str(finding))


def _add(said: list[str], *lines: str) -> None:
    said += [line for line in lines if line not in said]
