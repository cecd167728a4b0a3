"""A link's status, as data and as text."""

import time
from typing import Any

from vllm_cc.valve.link.state import State
from vllm_cc.valve.link.values import format_rate

FORMAT_VERSION = 1

_PEER_ROWS = {
    "cells": "{cells_sent} sent, {cells_received} received, {cells_lost} lost on the way",
    "dropped": "{cells_altered} altered, {cells_replayed} replayed, {cells_stale} stale, "
    "{cells_overflowed} for lack of room",
    "packets": "{packets_sent} sent, {packets_received} received, {packets_dropped} dropped, "
    "{packets_refused} refused",
    "ticks": "{ticks_missed} missed, {send_errors} failed to send",
    "handshakes": "{handshakes} done, {handshakes_failed} failed",
}


def read_status(state: State, wait_seconds: float = 0) -> dict[str, Any]:
    """Waits up to `wait_seconds` for every peer to be connected."""
    record = state.require_running()
    deadline = time.monotonic() + wait_seconds
    while not is_connected(live := state.ask()) and time.monotonic() < deadline:
        time.sleep(0.05)
    layout = record.layout
    return {
        "format_version": FORMAT_VERSION,
        "node": layout.node,
        "pid": record.pid,
        "interface": layout.interface,
        "address": layout.address,
        "namespace": layout.namespace.name if layout.isolate else None,
        "rate_bits_per_second": record.rate,
        "cell_size": record.cell_size,
        **live,
        "peers": {name: record.peers[name] | peer for name, peer in live["peers"].items()},
    }


def is_connected(status: dict[str, Any]) -> bool:
    return all(peer["connected"] for peer in status["peers"].values())


def describe_node(status: dict[str, Any]) -> str:
    place = f"in namespace {status['namespace']}" if status["namespace"] else "not isolated"
    lines = [
        f"{status['node']} is up: {status['address']} on {status['interface']}, {place}",
        f"  {format_rate(status['rate_bits_per_second'])} to each peer, "
        f"in cells of {status['cell_size']} bytes",
    ]
    if not status["realtime"]:
        lines.append("  no real-time priority (CAP_SYS_NICE): load will show in the cells' timing")
    return "\n".join(lines)


def describe(status: dict[str, Any]) -> str:
    lines = [
        describe_node(status),
        f"  dropped {status['cells_from_strangers']} cells from strangers, "
        f"and {status['packets_unroutable']} packets for no peer",
    ]
    for name, peer in status["peers"].items():
        condition = "connected" if peer["connected"] else f"NOT CONNECTED: {peer['problem']}"
        lines += ["", f"{name} ({peer['address']}, at {peer['endpoint']}): {condition}"]
        lines += [f"  {title:<12}{row.format(**peer)}" for title, row in _PEER_ROWS.items()]
    return "\n".join(lines)
