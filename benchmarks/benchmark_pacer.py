"""What an observer learns from TLS records with and without the pacer, and what the pacer costs.

Takes about seven minutes and two cores: one for the pacer, one to replay and observe.
"""

import argparse
import random
import ssl
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.pacer import classifier, corpus, replay
from benchmarks.pacer.corpus import Reply
from benchmarks.pacer.rounds import run_round
from benchmarks.results_file import RESULTS_DIR, write_results
from benchmarks.tables import grid
from vllm_cc.errors import CcError
from vllm_cc.valve.pacer.settings import Settings

MOST_RANDOM_PADDING = 32
# Each defence, and the pacer's --filler.
ROUNDS = (
    ("plain", None),
    ("paced", "auto"),
    ("random_padding", None),
    ("plain", None),
    ("paced", "spaces"),
)
LONE_STREAM_SECONDS = 60
# A round that waits longer than this for its cores measures the machine's other work.
MOST_DENIED_CORES = 0.05
DEFAULTS = Settings()


def main() -> None:
    replies = [reply for reply in corpus.load() if reply.tokens]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replies", type=int, default=len(replies), help="how many to replay")
    parser.add_argument("--streams", type=int, default=128, help="how many at once")
    parser.add_argument("--realtime", action="store_true", help="use SCHED_FIFO, on a busy machine")
    parser.add_argument("--attempts", type=int, default=3, help="at a round that is disturbed")
    parser.add_argument("--output", type=Path, default=RESULTS_DIR / "pacer.json")
    args = parser.parse_args()
    if not 1 <= args.streams <= DEFAULTS.max_connections:
        parser.error(f"--streams must be between 1 and {DEFAULTS.max_connections}")
    if not (least := max(100, 2 * args.streams)) <= args.replies <= len(replies):
        parser.error(f"--replies must be between {least} and {len(replies)}")
    if args.attempts < 1:
        parser.error("--attempts must be at least 1")

    replies = replies[: args.replies]
    rounds = []
    for seed, (defence, filler) in enumerate(ROUNDS):
        rounds.append(measure(defence, filler, replies, args, seed))
        print(rounds[-1], flush=True)
    lone_stream = measure_lone_stream(replies, args.realtime)
    figures = headline(rounds)
    write_results(
        args.output,
        figures,
        {"tls": ssl.OPENSSL_VERSION, "scheduling": "SCHED_FIFO" if args.realtime else "default"},
        profile={
            "replies": len(replies),
            "topics": Counter(reply.topic for reply in replies),
            "origin": f"sampled from {corpus.MODEL}, up to {corpus.MAX_TOKENS} tokens each",
            "first_token_s": replay.FIRST_TOKEN,
            "token_gap_s": replay.TOKEN_GAP,
            "most_random_padding": MOST_RANDOM_PADDING,
            "folds": classifier.FOLDS,
            "streams": args.streams,
            "frame_size": DEFAULTS.frame_size,
            "tick_s": DEFAULTS.tick,
            "first_step_s": DEFAULTS.first_step,
        },
        rounds=rounds,
        lone_stream=lone_stream,
    )
    print(lone_stream, figures, sep="\n")


def measure(
    defence: str, filler: str | None, replies: list[Reply], args: argparse.Namespace, seed: int
) -> dict[str, Any]:
    replies = random.Random(seed).sample(replies, len(replies))
    padding = MOST_RANDOM_PADDING if defence == "random_padding" else 0
    disturbed = []
    for attempt in range(1, args.attempts + 1):
        scripts = [replay.script_for(r, seed << 32 | n, padding) for n, r in enumerate(replies)]
        played = run_round(scripts, args.streams, filler, args.realtime)
        if played.conditions["denied_cores"] <= MOST_DENIED_CORES or attempt == args.attempts:
            break
        disturbed.append({"conditions": played.conditions, "delay_ms": _summary(played.delays)})
        print(f"disturbed, so running it again: {disturbed[-1]}", flush=True)
    captures = played.captures
    result = {
        "defence": defence,
        "filler": filler,
        "conditions": played.conditions,
        "tokens_timed": len(played.delays),
        "delay_ms": _summary(played.delays),
        "disturbed_attempts": disturbed,
        "bytes_per_reply": round(np.mean([sum(capture.sizes) for capture in captures])),
        "seconds_per_reply": round(float(np.mean([c.times[-1] for c in captures])), 2),
    }
    topics = [reply.topic == replies[0].topic for reply in replies]
    subjects = [reply.subject for reply in replies]
    if defence != "paced":
        return result | {"auc": classifier.attack(captures, topics, subjects)["auc"]}
    steps = [len(capture.sizes) for capture in captures]
    # Two topics may have like lengths, and then a leak of the true end would not show above.
    ends = np.array([sum(script.gaps) for script in scripts])
    medians = {step: np.median(ends[np.array(steps) == step]) for step in set(steps)}
    ends_late = [end > medians[step] for end, step in zip(ends, steps, strict=True)]
    return result | {
        "record_sizes": sorted({size for capture in captures for size in capture.sizes}),
        "replies_by_frame_count": dict(sorted(Counter(steps).items())),
        **classifier.attack(captures, topics, subjects, steps),
        "auc_late_end": classifier.attack(captures, ends_late, subjects, steps)["auc_within_step"],
    }


def _summary(delays: list[float]) -> dict[str, float]:
    shares = {"p50": 0.5, "p99": 0.99, "max": 1}
    return {name: round(1000 * float(np.quantile(delays, q)), 2) for name, q in shares.items()}


def measure_lone_stream(replies: list[Reply], realtime: bool) -> dict[str, Any]:
    """The observer's best case: on an idle pacer, does text make a frame early or late?"""
    rng = random.Random(0)
    tokens = [token for reply in replies for token in reply.tokens]
    script = replay.script_for(Reply("", "", tokens[: 25 * LONE_STREAM_SECONDS]), seed=0)
    # Text comes in bursts of half a second, with about as much silence between them.
    script.gaps = [0.02 if n % 25 else rng.uniform(0.2, 0.8) for n in range(len(script.events))]
    played = run_round([script], 1, "auto", realtime)
    [capture] = played.captures
    has_text = np.array([b"data:" in data for _, data in capture.reads])
    lateness = np.array(capture.times) - DEFAULTS.tick * np.arange(len(has_text))
    auc = roc_auc_score(has_text, lateness)
    shift = np.median(lateness[has_text]) - np.median(lateness[~has_text])
    return {
        "conditions": played.conditions,
        "frames": len(has_text),
        "auc_text_or_filler": round(float(max(auc, 1 - auc)), 4),
        "median_shift_us": round(1e6 * float(shift), 1),
    }


def headline(rounds: list[dict[str, Any]]) -> dict[str, float]:
    """Of two rounds, each figure takes the one that is less kind to the pacer."""
    plain, padded, paced = (
        [each for each in rounds if each["defence"] == name]
        for name in ("plain", "random_padding", "paced")
    )
    direct_delay = min(each["delay_ms"]["p50"] for each in plain)
    paced_bytes = max(each["bytes_per_reply"] for each in paced)
    return {
        "auc_plain": min(_best(each["auc"]) for each in plain),
        "auc_plain_spread": round(float(np.ptp([_best(each["auc"]) for each in plain])), 4),
        "auc_random_padding": _best(padded[0]["auc"]),
        "auc_paced": max(_best(each["auc"]) for each in paced),
        "auc_paced_within_step": max(_best(each["auc_within_step"]) for each in paced),
        "auc_paced_late_end": max(_best(each["auc_late_end"]) for each in paced),
        "added_delay_p99_ms": round(max(e["delay_ms"]["p99"] for e in paced) - direct_delay, 2),
        "kbit_per_stream": round(8 * max(paced[0]["record_sizes"]) / DEFAULTS.tick / 1000),
        "bandwidth_ratio": round(paced_bytes / min(e["bytes_per_reply"] for e in plain), 2),
        "pacer_cores": max(each["conditions"]["pacer_cores"] for each in paced),
    }


def _best(auc_by_model: dict[str, float]) -> float:
    return max(auc_by_model.values())


def table(results: dict[str, Any]) -> str:
    """The Markdown that docs/pacer.md shows."""
    figures, profile, lone = results["headline"], results["profile"], results["lone_stream"]
    names = {
        "plain": "None",
        "random_padding": f"Random padding, 0 to {profile['most_random_padding']} bytes a chunk",
        "paced": "The pacer",
    }
    header = ["Defence", "Attack's AUC", "AUC within a step", "Median token delay, ms", "p99, ms"]
    header += ["kB a reply", "Seconds a reply"]
    rows = []
    for each in sorted(results["rounds"], key=lambda each: list(names).index(each["defence"])):
        overall, within = (
            ", ".join(f"{auc:.3f}" for auc in each.get(name, {}).values())
            for name in ("auc", "auc_within_step")
        )
        delays = [f"{each['delay_ms'][name]:.1f}" for name in ("p50", "p99")]
        reply = [f"{each['bytes_per_reply'] / 1000:.0f}", f"{each['seconds_per_reply']:.1f}"]
        name = names[each["defence"]] + {"auto": ", gzip", "spaces": ", spaces"}.get(
            each.get("filler"), ""
        )
        rows.append([name, overall, within, *delays, *reply])
    lines = [grid(header, rows)]
    first_token, gap = (
        " to ".join(f"{1000 * seconds:g}" for seconds in profile[name])
        for name in ("first_token_s", "token_gap_s")
    )
    hardware = results["hardware"]
    lines += [
        "",
        f"- **Cost.** With {profile['streams']} streams, the pacer adds "
        f"{figures['added_delay_p99_ms']:.1f} ms to a token at p99, and uses "
        f"{figures['pacer_cores']:.0%} of a core.",
        "- **Jitter.** An attack on where in its step a reply ended has an AUC of "
        f"{figures['auc_paced_late_end']:.3f}. On an otherwise idle pacer, timing tells frames "
        f"with text from filler with an AUC of {lone['auc_text_or_filler']:.3f}.",
        f"- **Workload.** Each row replays {profile['replies']:,} replies on "
        f"{' and '.join(sorted(profile['topics']))}, {profile['origin']}. Their timing is "
        f"simulated: {first_token} ms to the first token, then {gap} ms a token. All requests "
        "have one size.",
        "- **Attack.** It guesses the topic from TLS records on loopback: first by logistic "
        "regression on n-grams of sizes, then by boosted trees on sizes and gaps. Both are "
        f"retrained for each row, and tested in {profile['folds']} folds on unseen subjects. An "
        "AUC of 0.5 is chance.",
        f"- **Command.** `{results['command']}`, on {hardware['cores']} cores of an "
        f"{hardware['cpu']}, with {hardware['scheduling']} scheduling and no CC.",
    ]
    if repeats := sum(len(each["disturbed_attempts"]) for each in results["rounds"]):
        lines[-1] += f" {repeats} rounds were repeated because other work disturbed them."
    return "\n".join(lines)


if __name__ == "__main__":
    try:
        main()
    except CcError as error:
        raise SystemExit(error) from None
