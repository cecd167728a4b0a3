"""Our series on /metrics.

The workers are asked at each scrape, so a step pays nothing. A stat logger plugin would not do:
merely installing one turns statistics on for everybody.
"""

import asyncio
import functools
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vllm_cc.engine.metrics import seams
from vllm_cc.engine.metrics.hosts import collect_hosts

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm.v1.engine.async_llm import AsyncLLM

REPORT_METHOD = "vllm_cc_report"
# Asking pauses a pipelined engine for a step, and /metrics needs no API key.
_LEAST_INTERVAL_S = 0.25
# A busy engine answers between steps. After this, the scrape gets the last answer.
_PATIENCE_S = 2.0

_WORKER = ["engine", "rank"]
_PER_DIRECTION = {
    "count": ("vllm_cc:crossings", "Copies that vllm-cc made between host and GPU."),
    "bytes": ("vllm_cc:crossing_bytes", "Bytes in those copies."),
    "blocked_s": ("vllm_cc:blocked_seconds", "Time for which those copies held their caller."),
}
_PER_WORKER = {
    "steps": ("vllm_cc:steps", "Steps that ran the model."),
    "replayed_steps": ("vllm_cc:replayed_steps", "Those of them that were replayed whole."),
    "skipped_uploads": ("vllm_cc:skipped_uploads", "Uploads left out as unchanged."),
}
_OF_OFFLOAD = {
    "stored": ("vllm_cc:kv_stored_bytes", "KV bytes stored in the host pool."),
    "restored": ("vllm_cc:kv_restored_bytes", "KV bytes restored from the host pool."),
    "failed": ("vllm_cc:kv_failed_transfers", "KV stores and restores that failed."),
}


class _Collector:
    def __init__(self) -> None:
        self.startup_seconds: dict[str, float] = {}
        self._reports: list[dict[str, Any]] = []
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = -_LEAST_INTERVAL_S
        self._answered_at = time.monotonic()

    async def refresh(self, engine_client: "AsyncLLM") -> list[dict[str, Any]]:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(engine_client))
        await asyncio.wait([self._asking], timeout=_PATIENCE_S)
        return self._reports

    async def _ask(self, engine_client: "AsyncLLM") -> None:
        await asyncio.sleep(self._asked_at + _LEAST_INTERVAL_S - time.monotonic())
        self._asked_at = time.monotonic()
        # A dead engine is for /health to report. Its last counts are still worth a scrape.
        with suppress(Exception):
            core = engine_client.engine_core
            answers = await asyncio.gather(
                *(
                    core._call_utility_async("collective_rpc", REPORT_METHOD, engine=engine)
                    for engine in core.core_engines
                )
            )
            self._reports = [report for answer in answers for report in answer]
            self._answered_at = time.monotonic()

    def collect(self) -> Iterator[Metric]:
        reports = {(str(r["engine"]), str(r["rank"])): r for r in self._reports}
        described = ["mode", "switches", "upload_route", "version"]
        info = GaugeMetricFamily(
            "vllm_cc:info", "The GPU's CC mode, and the plan.", labels=_WORKER + described
        )
        for worker, report in reports.items():
            info.add_metric([*worker, *(report[label] for label in described)], 1)
        yield info
        yield from self._troubles(reports)
        startup = GaugeMetricFamily(
            "vllm_cc:startup_seconds", "What each phase of the start took.", labels=["phase"]
        )
        for phase, seconds in self.startup_seconds.items():
            startup.add_metric([phase], seconds)
        yield startup
        yield from collect_hosts({worker: report["host"] for worker, report in reports.items()})
        for field, (name, text) in _PER_DIRECTION.items():
            family = CounterMetricFamily(name, text, labels=[*_WORKER, "direction"])
            for worker, report in reports.items():
                for direction in ("upload", "download"):
                    family.add_metric([*worker, direction], report[direction][field])
            yield family
        for field, (name, text) in _PER_WORKER.items():
            family = CounterMetricFamily(name, text, labels=_WORKER)
            for worker, report in reports.items():
                family.add_metric(worker, report[field])
            yield family
        for field, (name, text) in _OF_OFFLOAD.items():
            family = CounterMetricFamily(name, text, labels=_WORKER)
            for worker, report in reports.items():
                if report["kv"] is not None:
                    family.add_metric(worker, report["kv"].get(field, 0))
            yield family

    def _troubles(self, reports: dict[tuple[str, str], dict[str, Any]]) -> Iterator[Metric]:
        age = time.monotonic() - self._answered_at
        yield GaugeMetricFamily("vllm_cc:report_age_seconds", "Since all workers answered.", age)
        text = "1 for each fast path that a worker should have had, and lost."
        fell_back = GaugeMetricFamily("vllm_cc:fell_back", text, labels=[*_WORKER, "path"])
        for worker, report in reports.items():
            for path in report["fallbacks"]:
                fell_back.add_metric([*worker, path], 1)
        yield fell_back


COLLECTOR = _Collector()


class _RefreshOnScrape:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: object, send: object) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            await COLLECTOR.refresh(scope["app"].state.engine_client)
        await self._app(scope, receive, send)


@functools.cache
def install() -> None:
    if seams.METRICS.check():
        seams.METRICS_ROUTE.wrap(_attach_route)
        seams.METRICS_REGISTRY.wrap(_get_registry)


def _attach_route(original: Callable[..., None], app: "FastAPI") -> None:
    original(app)
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        # vLLM adds two routes. With several API servers, only the last reads the registry.
        app.routes.insert(0, app.routes.pop())
    app.add_middleware(_RefreshOnScrape)


def _get_registry(original: Callable[[], CollectorRegistry]) -> CollectorRegistry:
    registry = original()
    with suppress(KeyError):
        registry.unregister(COLLECTOR)
    registry.register(COLLECTOR)
    return registry
