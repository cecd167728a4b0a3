"""Accepts connections, and counts them from before their TLS handshake."""

import asyncio
import errno
import functools
import logging
import resource
import socket
import time

from aiohttp import web

from vllm_cc.errors import CcError
from vllm_cc.valve.pacer.certificates import Certificates
from vllm_cc.valve.pacer.proxy import Proxy
from vllm_cc.valve.pacer.settings import Settings

log = logging.getLogger(__name__)

# Past the cap, this many connections get a health check or a 503. Any more are closed unanswered.
_SPARE_CONNECTIONS = 64
_SPARE_TIMEOUT = 5.0
_HANDSHAKE_TIMEOUT = 10.0
_OTHER_FILES = 64


def bind(host: str, port: int) -> list[socket.socket]:
    """A listening socket for each of the host's addresses."""
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        for family, _, _, _, address in dict.fromkeys(found):
            shared_port = sockets[0].getsockname()[1] if sockets else port
            try:
                where = (address[0], shared_port, *address[2:])
                sockets.append(socket.create_server(where, family=family, backlog=1024))
            except OSError as error:
                # A name may have an IPv6 address on a machine that has no IPv6.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
        if not sockets:
            raise OSError("this machine has no such address")
    except (OSError, UnicodeError) as error:
        for bound in sockets:
            bound.close()
        raise CcError(f"can't listen on {host}:{port}: {error}") from None
    return sockets


def reserve_files(max_connections: int) -> None:
    needed = 2 * (max_connections + _SPARE_CONNECTIONS) + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise CcError(
            f"{max_connections} connections need {needed} open files, and the limit is {hard}; "
            "lower --max-connections or raise ulimit -n"
        )
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


class Listener:
    def __init__(self, proxy: Proxy, certificates: Certificates | None, settings: Settings) -> None:
        self._certificates = certificates
        self._settings = settings
        self._regular = _Pool(proxy, settings.max_connections, settings.client_timeout, False)
        self._spare = _Pool(proxy, _SPARE_CONNECTIONS, _SPARE_TIMEOUT, is_over_cap=True)
        self._handshakes: set[asyncio.Task[None]] = set()

    async def accept_forever(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        with listening:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listening)
                except OSError as error:
                    log.warning("can't accept a connection: %s", error.strerror)
                    await asyncio.sleep(0.1)
                    continue
                self._admit(connection)
                # A flood of connections must leave the clock its turn.
                await asyncio.sleep(0)

    async def close(self, timeout: float) -> None:
        """Close every connection, and give the bytes already written `timeout` to leave."""
        for handshake in self._handshakes:
            handshake.cancel()
        pools = (self._regular, self._spare)
        for pool in pools:
            for handler in pool.server.connections:
                handler.force_close()
        deadline = time.monotonic() + timeout
        while any(pool.count_open() for pool in pools) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _admit(self, connection: socket.socket) -> None:
        for pool in (self._regular, self._spare):
            if pool.admit(connection):
                handshake = asyncio.create_task(self._connect(connection, pool))
                self._handshakes.add(handshake)
                handshake.add_done_callback(self._handshakes.discard)
                return
        connection.close()

    async def _connect(self, connection: socket.socket, pool: "_Pool") -> None:
        tls = self._certificates.context if self._certificates else None
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The kernel drops a client that has taken no bytes for this long.
            patience_ms = round(1000 * self._settings.client_timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
            await asyncio.get_running_loop().connect_accepted_socket(
                pool.server,
                connection,
                ssl=tls,
                ssl_handshake_timeout=_HANDSHAKE_TIMEOUT if tls else None,
                ssl_shutdown_timeout=pool.idle_timeout if tls else None,
            )
        except OSError:
            # Port scans and TCP probes end here all day.
            connection.close()


class _Pool:
    def __init__(self, proxy: Proxy, size: int, idle_timeout: float, is_over_cap: bool) -> None:
        self._size = size
        self.idle_timeout = idle_timeout
        self._sockets: list[socket.socket] = []
        self.server = web.Server(
            functools.partial(proxy.handle, is_over_cap=is_over_cap),
            handler_cancellation=True,
            keepalive_timeout=idle_timeout,
            # How long the rest of a refused request is read, so that its client sees the refusal.
            lingering_time=min(idle_timeout, 10),
            access_log=None,
            auto_decompress=False,
        )

    def count_open(self) -> int:
        self._sockets = [each for each in self._sockets if each.fileno() != -1]
        return len(self._sockets)

    def admit(self, connection: socket.socket) -> bool:
        if len(self._sockets) >= self._size and self.count_open() >= self._size:
            return False
        self._sockets.append(connection)
        return True
