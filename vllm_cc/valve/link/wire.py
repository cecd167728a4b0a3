"""The UDP socket that carries the cells."""

import errno
import socket
from typing import NamedTuple

from vllm_cc.errors import CcError
from vllm_cc.valve.link.config import Config, Node

_BUFFER_BYTES = 4 * 1024 * 1024
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33
# Never fragment, and ignore "too big" messages, by which a stranger could change the packets.
_PMTUDISC_PROBE = 3


class _Family(NamedTuple):
    family: socket.AddressFamily
    header_bytes: int
    level: int
    mtu_discovery_option: int
    mtu_option: int


_FAMILIES = {
    4: _Family(socket.AF_INET, 20 + 8, socket.IPPROTO_IP, 10, 14),
    6: _Family(socket.AF_INET6, 40 + 8, socket.IPPROTO_IPV6, 23, 24),
}


def datagram_bytes(config: Config, own: Node) -> int:
    return config.cell_size - _FAMILIES[own.endpoint.host.version].header_bytes


def open_wire(config: Config, own: Node) -> socket.socket:
    family = _FAMILIES[own.endpoint.host.version]
    for peer in config.peers_of(own):
        _check_cells_fit(config.cell_size, peer, family)
    try:
        wire = socket.socket(family.family, socket.SOCK_DGRAM)
        _bind(wire, own)
    except OSError as error:
        raise CcError(f"cannot listen on UDP {own.endpoint}: {error.strerror}") from None
    wire.setsockopt(family.level, family.mtu_discovery_option, _PMTUDISC_PROBE)
    for forced, capped in (
        (_SO_SNDBUFFORCE, socket.SO_SNDBUF),
        (_SO_RCVBUFFORCE, socket.SO_RCVBUF),
    ):
        try:
            wire.setsockopt(socket.SOL_SOCKET, forced, _BUFFER_BYTES)
        except PermissionError:
            wire.setsockopt(socket.SOL_SOCKET, capped, _BUFFER_BYTES)
    return wire


def _bind(wire: socket.socket, own: Node) -> None:
    try:
        wire.bind((str(own.endpoint.host), own.endpoint.port))
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        # A cloud's public address is translated, and is on no interface.
        wire.bind(("", own.endpoint.port))


def _check_cells_fit(cell_size: int, peer: Node, family: _Family) -> None:
    try:
        with socket.socket(family.family, socket.SOCK_DGRAM) as probe:
            # Connecting a UDP socket looks the route up, and sends nothing.
            probe.connect((str(peer.endpoint.host), peer.endpoint.port))
            mtu = probe.getsockopt(family.level, family.mtu_option)
    except OSError:
        return  # A route may yet appear. Until then, the status says that there is none.
    if cell_size > mtu:
        raise CcError(
            f"cells of {cell_size} bytes do not fit the route to {peer.name}, whose MTU is {mtu}. "
            f"Set `cell_size = {mtu}` on every node"
        )
