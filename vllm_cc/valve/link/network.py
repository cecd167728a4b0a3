"""Makes and removes the link's device, routes and namespace.

They outlive the link's process, so that when it dies packets are dropped, and find no other way.
A gateway's guarded interface is moved into the namespace, where the link is all that it can reach.
"""

import contextlib
import fcntl
import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vllm_cc.errors import CcError
from vllm_cc.valve.link import system
from vllm_cc.valve.link.config import Config, Node
from vllm_cc.valve.link.native import PACKET_BYTES
from vllm_cc.valve.link.system import ip

_TUN_PATH = "/dev/net/tun"
_TUNSETIFF = 0x400454CA
_IFF_TUN_WITHOUT_PREFIX = 0x0001 | 0x1000


@dataclass(frozen=True)
class Layout:
    """A node's side of the link, in the words that `ip` takes."""

    node: str
    interface: str
    address: str
    routes: list[str]
    isolate: bool
    gateway_interface: str | None
    gateway_address: str | None

    @classmethod
    def of(cls, config: Config, own: Node) -> Self:
        return cls(
            node=own.name,
            interface=config.interface,
            address=str(own.address),
            routes=[str(subnet) for peer in config.peers_of(own) for subnet in peer.subnets],
            isolate=own.isolate,
            gateway_interface=own.gateway_interface,
            gateway_address=str(own.gateway_address) if own.gateway_address else None,
        )

    @property
    def namespace(self) -> Path:
        return system.NAMESPACES / f"vllm-cc-{self.node}"

    @property
    def label(self) -> str:
        """Marks the device as ours, so that no other of its name is ever changed."""
        return f"vllm-cc link {self.node}"


def require_privileges(layout: Layout, purpose: str) -> None:
    needed = ["CAP_NET_ADMIN", "CAP_SYS_ADMIN"] if layout.isolate else ["CAP_NET_ADMIN"]
    system.require_capabilities(purpose, *needed)


def is_built(layout: Layout) -> bool:
    if layout.isolate and not system.is_namespace(layout.namespace):
        return False
    with _inside(layout):
        return _has_our_device(layout)


def build(layout: Layout) -> None:
    os.close(_open_tun())  # for its error, which is clearer than ip's
    if layout.gateway_interface:
        _check_is_spare(layout.gateway_interface)
    if layout.isolate and not system.is_namespace(layout.namespace):
        layout.namespace.unlink(missing_ok=True)
        ip("netns", "add", layout.namespace.name)
    if layout.gateway_interface:
        ip("link", "set", "dev", layout.gateway_interface, "netns", layout.namespace.name)
    with _inside(layout):
        _add_device(layout)
        if layout.isolate:
            ip("link", "set", "dev", "lo", "up")
            # Guarded programs have no capabilities, yet may want a low port, or to ping.
            _set_ipv4_option("ip_unprivileged_port_start", "0", required=False)
            _set_ipv4_option("ping_group_range", f"0 {2**31 - 1}", required=False)
        if layout.gateway_interface and layout.gateway_address:
            _set_ipv4_option("ip_forward", "1", required=True)
            ip("address", "replace", layout.gateway_address, "dev", layout.gateway_interface)
            ip("link", "set", "dev", layout.gateway_interface, "up")


def open_device(layout: Layout) -> int:
    with _inside(layout):
        device = _open_tun()
        request = struct.pack("16sH22x", layout.interface.encode(), _IFF_TUN_WITHOUT_PREFIX)
        try:
            fcntl.ioctl(device, _TUNSETIFF, request)
        except OSError as error:
            os.close(device)
            raise CcError(f"cannot attach to {layout.interface}: {error.strerror}") from None
        return device


def dismantle(layout: Layout) -> int:
    """Returns how many programs are still in the namespace. It is kept for them, if any."""
    if layout.isolate and not system.is_namespace(layout.namespace):
        layout.namespace.unlink(missing_ok=True)
        return 0
    with _inside(layout) as home:
        if _has_our_device(layout):
            ip("link", "delete", "dev", layout.interface)
        if layout.gateway_interface and _find_interface(layout.gateway_interface):
            # The move leaves it down and without addresses, so the guarded host stays cut off.
            ip("link", "set", "dev", layout.gateway_interface, "netns", str(home))
    if not layout.isolate:
        return 0
    if not (programs := system.processes_in(layout.namespace)):
        ip("netns", "delete", layout.namespace.name)
    return programs


@contextlib.contextmanager
def _inside(layout: Layout) -> Iterator[Path | None]:
    with system.entered(layout.namespace) if layout.isolate else contextlib.nullcontext() as home:
        yield home


def _add_device(layout: Layout) -> None:
    name = layout.interface
    if _find_interface(name):
        raise CcError(f"an interface named {name} exists; set another `interface` in [link]")
    ip("tuntap", "add", "dev", name, "mode", "tun")
    ip("link", "set", "dev", name, "alias", layout.label, "mtu", str(PACKET_BYTES))
    # The link carries no IPv6. This fails where the kernel has none either.
    with contextlib.suppress(CcError):
        ip("link", "set", "dev", name, "addrgenmode", "none")
    ip("address", "add", layout.address, "dev", name)
    ip("link", "set", "dev", name, "up")
    for route in layout.routes:
        ip("route", "add", route, "dev", name, "src", layout.address)


def _open_tun() -> int:
    try:
        return os.open(_TUN_PATH, os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        raise CcError(
            f"cannot open {_TUN_PATH}: {error.strerror}. "
            f"Load the tun module, or give the container `--device {_TUN_PATH}`"
        ) from None


def _find_interface(name: str) -> dict[str, Any] | None:
    interfaces = json.loads(ip("-json", "address", "show"))
    return next((each for each in interfaces if each.get("ifname") == name), None)


def _has_our_device(layout: Layout) -> bool:
    devices = json.loads(ip("-json", "link", "show"))
    ours = (layout.interface, layout.label)
    return any((each.get("ifname"), each.get("ifalias")) == ours for each in devices)


def _check_is_spare(name: str) -> None:
    """Moving an interface wipes its addresses, which could cut this machine off."""
    if not (interface := _find_interface(name)):
        raise CcError(f"gateway_interface is {name}, but this machine has no such interface")
    uses = [each["local"] for each in interface["addr_info"] if each["scope"] != "link"]
    uses += [f"part of {interface['master']}"] if "master" in interface else []
    if uses:
        raise CcError(
            f"gateway_interface {name} is in use ({', '.join(uses)}). The link takes it over "
            "whole, so it must have no address and belong to no bridge or bond"
        )


def _set_ipv4_option(name: str, value: str, required: bool) -> None:
    try:
        Path("/proc/sys/net/ipv4", name).write_text(value)
    except OSError as error:
        if required:
            raise CcError(f"cannot set net.ipv4.{name}: {error.strerror}") from None
