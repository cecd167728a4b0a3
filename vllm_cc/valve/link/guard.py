"""Starts a program in the link's namespace. csrc/link/confine.c does the confining."""

import os
import pwd
import sys
from pathlib import Path
from typing import NoReturn

from vllm_cc.errors import CcError
from vllm_cc.valve.link import system
from vllm_cc.valve.link.native import program
from vllm_cc.valve.link.network import Layout
from vllm_cc.valve.link.state import STATE_ROOT, Record, State

# Ways around the link that a network namespace leaves open.
HIDDEN_PATHS = (
    # These look names up in DNS on a program's behalf.
    "/run/nscd",
    "/run/systemd",
    "/run/avahi-daemon",
    # These start programs elsewhere.
    "/run/dbus",
    "/run/user",
    "/run/docker.sock",
    "/run/containerd",
    "/run/podman",
    "/run/crio",
    # These reach a network or the hypervisor directly.
    "/dev/infiniband",
    "/dev/vsock",
)


def run_guarded(state: State, command: list[str], user: str | None) -> NoReturn:
    record = state.require_running()
    if not record.layout.isolate:
        raise CcError(
            f"{state.node} has `isolate = no`, so it has no namespace to run a program in. "
            f"Any program on this machine can use {record.layout.interface}"
        )
    environment = dict(os.environ)
    for name, value in interface_settings(record.layout).items():
        if environment.get(name, value) != value:
            print(f"vllm-cc link: {name} is {value} inside the link", file=sys.stderr)
        environment[name] = value

    identity = [str(os.geteuid()), str(os.getegid()), ""]
    if account := _account(user):
        groups = ",".join(map(str, os.getgrouplist(account.pw_name, account.pw_gid)))
        identity = [str(account.pw_uid), str(account.pw_gid), groups]
        if account.pw_uid != os.geteuid():
            name = account.pw_name
            environment |= {"HOME": account.pw_dir, "USER": name, "LOGNAME": name}

    hidden = [record.key_path, str(STATE_ROOT), *HIDDEN_PATHS]
    words = [str(_open_namespace(record)), str(state.hosts_path), *identity, *hidden]
    os.execve(program(), [program(), "confine", *words, "--", *command], environment)


def interface_settings(layout: Layout) -> dict[str, str]:
    return {
        "VLLM_HOST_IP": layout.address,
        "GLOO_SOCKET_IFNAME": layout.interface,
        "TP_SOCKET_IFNAME": layout.interface,
        "NCCL_SOCKET_IFNAME": layout.interface,
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",
    }


def _account(user: str | None) -> pwd.struct_passwd | None:
    """Under sudo, the default is whoever called it: root could escape through the files it owns."""
    user = os.environ.get("SUDO_UID") if user is None else user
    if user is None:
        return None
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError:
        raise CcError(f"there is no user {user!r} on this machine") from None


def _open_namespace(record: Record) -> int:
    path = record.layout.namespace
    # A link brought up under `ip netns exec` has its mounts to itself.
    for candidate in (path, Path(f"/proc/{record.pid}/root{path}")):
        if system.is_namespace(candidate):
            namespace = os.open(candidate, os.O_RDONLY)
            os.set_inheritable(namespace, True)
            return namespace
    raise CcError(f"the namespace {path} is gone; take the link down and bring it up again")
