"""Assembles one worker's crossings from the plan's switches."""

from dataclasses import asdict
from typing import Any

import torch

from vllm_cc.bridge import routes
from vllm_cc.bridge.downloads import Downloader, DownloadStyle
from vllm_cc.bridge.drain import Drain
from vllm_cc.bridge.kv.lane import Channel
from vllm_cc.bridge.kv.mover import Mover
from vllm_cc.bridge.port import open_port
from vllm_cc.bridge.route_probe import settle_route
from vllm_cc.bridge.tally import Tally
from vllm_cc.bridge.uploads import Uploader
from vllm_cc.engine.decode.indices import IndexUploads
from vllm_cc.engine.offload.idling import Idling
from vllm_cc.policy.plan import Decision, Plan
from vllm_cc.policy.switches import ROUTES, Switch, in_order


class DecodePath:
    """A part that no switch asks for is None, and stock's code then does that job."""

    def __init__(self, plan: Plan, vllm_config: Any, device: torch.device) -> None:
        self.plan = plan
        self.switches = set(plan.switches)
        self.decisions: list[Decision] = []
        self.steps = 0
        # Set by KV offload, which starts later.
        self.kv_mover: Mover | None = None
        self.idling = Idling(vllm_config)
        self._port = open_port(device)
        self.uploader = self._make_uploader()
        self.indices = IndexUploads(self.uploader) if self.uploader else None
        self.drain = self._make_drain(vllm_config)
        self.downloader = self._make_downloader(vllm_config)

    def report(self) -> dict[str, Any]:
        uploader, downloader = self.uploader, self.downloader
        kv = self.kv_mover.channel if self.kv_mover else Channel()
        return {
            "planned": [switch.value for switch in in_order(self.plan.switches)],
            "switches": ",".join(in_order(frozenset(self.switches))) or "none",
            "decisions": [list(decision) for decision in self.decisions],
            "upload_route": uploader.sender.route.name if uploader else "stock",
            "steps": self.steps,
            "skipped_uploads": uploader.skipped if uploader else 0,
            "upload": asdict((uploader.sender.tally if uploader else Tally()) + kv.uploads),
            "download": asdict((downloader.tally if downloader else Tally()) + kv.downloads),
            "kv": dict(self.kv_mover.totals) if self.kv_mover else None,
        }

    def _make_uploader(self) -> Uploader | None:
        packs, skips = (s in self.switches for s in (Switch.PACKED_UPLOADS, Switch.SKIP_UNCHANGED))
        if not (packs or skips or self.switches & ROUTES):
            return None
        wanted: routes.Route | None = routes.PLAIN
        if Switch.PROBED_ROUTE in self.switches:
            wanted = None
        elif Switch.PAGEABLE_ROUTE in self.switches:
            wanted = routes.pageable()
        elif self.switches & {Switch.STAGED_ROUTE, Switch.STAGING}:
            wanted = routes.STAGED
        sender = routes.Sender(self._port)
        found = settle_route(sender, wanted)
        reason = f"{found.reason}; kernels read what was sent ({found.seconds:.2f} s probe)"
        self.decisions.append(Decision("upload route", found.route.name, reason))
        return Uploader(sender, packs, skips)

    def _make_drain(self, vllm_config: Any) -> Drain | None:
        if Switch.DRAIN not in self.switches:
            return None
        # vLLM hears only one rank's errors, and the others would wait on a rank that failed.
        has_peers = vllm_config.parallel_config.world_size > 1
        return Drain(self.plan.drain_timeout_s, self._port.enter_thread, failure_is_fatal=has_peers)

    def _make_downloader(self, vllm_config: Any) -> Downloader | None:
        persistent = Switch.PERSISTENT_OUTPUTS in self.switches
        style = DownloadStyle(
            packed=Switch.PACKED_DOWNLOAD in self.switches,
            pinned_ring=persistent or Switch.PINNED_OUTPUTS in self.switches,
            event_ring=persistent,
            on_compute_stream=persistent or Switch.NO_COPY_STREAM in self.switches,
        )
        if self.drain is None and style == DownloadStyle():
            return None
        return Downloader(self._port, style, self.drain, vllm_config.max_concurrent_batches)
