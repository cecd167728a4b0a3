"""What a server has done so far, by its metrics and by the emulator's ledger."""

import functools
from pathlib import Path

from vllm_cc.bridge.emulator.ledger import read_ledger
from vllm_cc.harness.arms import Arm
from vllm_cc.harness.server import Server, total

_DRAFT_COUNTS = ("drafts", "draft_tokens", "accepted_tokens")


def read_counts(server: Server, arm: Arm, ledger_path: Path) -> dict[str, float]:
    count = functools.partial(total, server.metrics())
    counts = {
        "steps": count("vllm:iteration_tokens_total_count"),
        "preemptions": count("vllm:num_preemptions_total"),
    }
    counts |= {name: count(f"vllm:spec_decode_num_{name}_total") for name in _DRAFT_COUNTS}
    if arm.is_ours:
        for direction in ("upload", "download"):
            counts[f"own_{direction}s"] = count("vllm_cc:crossings_total", direction=direction)
    if arm.profile is not None:
        ledger = read_ledger(ledger_path)
        counts["uploads"], counts["downloads"] = ledger.uploads.count, ledger.downloads.count
        counts["launches"] = ledger.kernel_launches + ledger.graph_launches
    return counts


def rates(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """Crossings and launches a step between two readings, and how well the drafts did."""
    counts = {name: count - before[name] for name, count in after.items()}
    found = {name: counts.pop(name) for name in ("steps", "preemptions")}
    drafts, drafted, accepted = (counts.pop(name) for name in _DRAFT_COUNTS)
    if drafts and drafted:
        found["draft_acceptance"] = accepted / drafted
        found["tokens_per_draft"] = 1 + accepted / drafts
    steps = found["steps"]
    return found | {f"{name}_per_step": n / steps for name, n in counts.items() if steps}
