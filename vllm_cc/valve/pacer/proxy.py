"""Takes a request from its arrival to the last byte of its reply."""

import asyncio
from http import HTTPStatus

from aiohttp import web

from vllm_cc.valve.pacer.failures import Failure
from vllm_cc.valve.pacer.metronome import LoopClock, Metronome
from vllm_cc.valve.pacer.reply import PacedReply
from vllm_cc.valve.pacer.request import describe_client, read_body
from vllm_cc.valve.pacer.routes import Api, Routes
from vllm_cc.valve.pacer.settings import KIB, Settings
from vllm_cc.valve.pacer.upstream import Upstream

_MAX_UNSENT = 64 * KIB
_SHUTTING_DOWN = "The server is shutting down."


class Proxy:
    def __init__(self, upstream: Upstream, routes: Routes, settings: Settings) -> None:
        self._upstream = upstream
        self._routes = routes
        self._settings = settings
        self._metronome = Metronome(settings.tick, LoopClock())
        self._relays: dict[PacedReply, asyncio.Task[None]] = {}
        self._is_draining = False
        self.requests_in_flight = 0

    async def handle(
        self, request: web.BaseRequest, is_over_cap: bool = False
    ) -> web.StreamResponse:
        self.requests_in_flight += 1
        try:
            return await self._handle(request, is_over_cap)
        finally:
            self.requests_in_flight -= 1

    def refuse_new_requests(self) -> None:
        self._is_draining = True

    def cut_short(self) -> None:
        """End each reply now: whole if the upstream has finished it, and else with an error."""
        for reply, relay in self._relays.items():
            relay.cancel()
            reply.fail(Failure(HTTPStatus.SERVICE_UNAVAILABLE, _SHUTTING_DOWN))
            reply.end_on_any_tick()

    async def _handle(self, request: web.BaseRequest, is_over_cap: bool) -> web.StreamResponse:
        path = request.rel_url.raw_path.removesuffix("/")
        route = self._routes.find(request.method, path)
        try:
            if self._is_draining:
                raise Failure(HTTPStatus.SERVICE_UNAVAILABLE, _SHUTTING_DOWN)
            if route is None:
                message = "This method and route are not forwarded; see vllm-cc pace --allow."
                raise Failure(HTTPStatus.FORBIDDEN, message)
            if is_over_cap and not route.is_health_check:
                message = f"The limit of {self._settings.max_connections} connections is reached."
                raise Failure(HTTPStatus.SERVICE_UNAVAILABLE, message)
            body = await read_body(request, self._settings)
        except Failure as refusal:
            return await self._refuse(request, route.api if route else Api.OTHER, refusal)

        client = describe_client(request, body, self._settings, may_keep_alive=not is_over_cap)
        reply = PacedReply(self._settings, client, route.api)
        if route.is_health_check or request.method == "OPTIONS":
            reply.end_on_any_tick()
        self._relays[reply] = asyncio.create_task(self._upstream.relay(request, path, body, reply))
        try:
            await self._send(request, reply)
        finally:
            # aiohttp cancels this handler when the client hangs up.
            self._relays.pop(reply).cancel()
        return _AlreadySent(client.keeps_alive)

    async def _refuse(
        self, request: web.BaseRequest, api: Api, refusal: Failure
    ) -> web.StreamResponse:
        client = describe_client(request, b"", self._settings, may_keep_alive=False)
        reply = PacedReply(self._settings, client, api)
        reply.fail(refusal)
        reply.end_on_any_tick()
        await self._send(request, reply)
        return _AlreadySent(keeps_alive=False)

    async def _send(self, request: web.BaseRequest, reply: PacedReply) -> None:
        if request.transport is None:
            return
        outlet = _Outlet(request.transport)
        self._metronome.add(reply, outlet)
        try:
            await outlet.finished.wait()
        finally:
            self._metronome.discard(reply)


class _Outlet:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.finished = asyncio.Event()

    def has_room(self) -> bool:
        transport = self._transport
        return not transport.is_closing() and transport.get_write_buffer_size() < _MAX_UNSENT

    def write(self, data: bytes) -> None:
        self._transport.write(data)

    def finish(self) -> None:
        self.finished.set()

    def abort(self) -> None:
        self._transport.abort()


class _AlreadySent(web.StreamResponse):
    """Leaves aiohttp nothing to write."""

    def __init__(self, keeps_alive: bool) -> None:
        super().__init__()
        self._keeps_alive = keeps_alive

    @property
    def keep_alive(self) -> bool:
        return self._keeps_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass
