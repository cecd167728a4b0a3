"""The start-up benchmark's ratios, its headline and its table."""

from statistics import median
from typing import Any

from benchmarks.tables import commands_block, grid, with_range

WARM = "warm"
STOCK_COLD, STOCK_WARM, OURS_COLD, BUNDLE = "stock-cold", "stock-warm", "ours-cold", "bundle"
STARTS = (STOCK_COLD, STOCK_WARM, OURS_COLD, BUNDLE)
TARGETED = ("8b", "hybrid-moe")
_RATIOS = {
    "speedup_vs_stock_cold": (STOCK_COLD, BUNDLE),
    "speedup_vs_stock_warm": (STOCK_WARM, BUNDLE),
    "time_without_bundle_vs_stock": (OURS_COLD, STOCK_COLD),
}
_WORSE = {
    "speedup_vs_stock_cold": min,
    "speedup_vs_stock_warm": min,
    "compiles_after_ready": max,
    "time_without_bundle_vs_stock": max,
    "same_tokens": min,
}
_TARGETS = {
    "speedup_vs_stock_cold": ("Times sooner than stock with empty caches", "At least 3"),
    "speedup_vs_stock_warm": ("Times sooner than stock with warm caches", "At least 1.3"),
    "compiles_after_ready": ("Kernels compiled while serving", "0"),
    "time_without_bundle_vs_stock": ("Time without a bundle, over stock's", "At most 1.15"),
    "same_tokens": ("The same tokens with and without a bundle: 1 is yes", "1"),
}

# One shape's rounds, by the name of the start.
Rounds = dict[str, list[dict[str, Any]]]


def figures(rounds: Rounds) -> dict[str, float]:
    """Those for which it has the starts. A ratio is of starts that had the same conditions."""
    found = {}
    for name, (above, below) in _RATIOS.items():
        if groups := _groups(rounds, above) & _groups(rounds, below):
            found[name] = _seconds(rounds[above], groups) / _seconds(rounds[below], groups)
    if compiled := _all(rounds, BUNDLE, "compiled_after_ready"):
        found["compiles_after_ready"] = max(map(len, compiled))
    without, with_bundle = _all(rounds, OURS_COLD, "tokens"), _all(rounds, BUNDLE, "tokens")
    if without and with_bundle:
        found["same_tokens"] = int(all(each == without[0] for each in without + with_bundle))
    return found


def _all(rounds: Rounds, start: str, key: str) -> list[Any]:
    return [each[key] for each in rounds.get(start, []) if key in each]


def _groups(rounds: Rounds, start: str) -> set[str]:
    return set(_all(rounds, start, "group"))


def _seconds(starts: list[dict[str, Any]], groups: set[str]) -> float:
    return median(each["first_token_s"] for each in starts if each["group"] in groups)


def headline(shapes: dict[str, Rounds]) -> dict[str, float]:
    """The worse of the two shapes, for each figure that both have. A rehearsal has its shape's."""
    names = TARGETED if shapes.keys() & set(TARGETED) else tuple(shapes)
    found = [figures(shapes.get(name, {})) for name in names]
    return {
        name: round(worse(each[name] for each in found), 3)
        for name, worse in _WORSE.items()
        if found and all(name in each for each in found)
    }


def table(shapes: dict[str, Rounds]) -> str:
    def cell(rounds: list[dict[str, Any]]) -> str:
        seconds = [each["first_token_s"] for each in rounds]
        return with_range([median(seconds), min(seconds), max(seconds)], ".1f") if seconds else ""

    rows = [
        (f"`{s}`", *(cell(each.get(name, [])) for name in STARTS)) for s, each in shapes.items()
    ]
    return grid(("Seconds to the first token", *STARTS), rows)


def report(results: dict[str, Any]) -> str:
    """For the docs: each run's conditions and table, after the headline."""
    parts = [_caption(results), _figures_table(results["shapes"])]
    served: dict[str, None] = {}
    said = ""
    for number, run in enumerate(results["runs"]):
        shapes = {
            shape: {name: [s for s in each if s["run"] == number] for name, each in rounds.items()}
            for shape, rounds in results["shapes"].items()
        }
        if _has_baseline(run, shapes):
            if (conditions := _conditions(run, shapes)) != said:
                parts.append(said := conditions)
            parts.append(table(shapes))
        else:
            served |= {f"`{s}`": None for s, each in shapes.items() if _all(each, BUNDLE, "tokens")}
    if served:
        listed = ", ".join(served)
        parts.append(f"Served from another machine's bundle, and compared for tokens: {listed}.")
    commands = [run["command"] for run in results["runs"]]
    return "\n\n".join([*parts, commands_block(commands)])


def _has_baseline(run: dict[str, Any], shapes: dict[str, Rounds]) -> bool:
    """Machines differ in speed, so a second one's times mean little without stock's there."""
    stocks = (rounds.get(name) for rounds in shapes.values() for name in (STOCK_COLD, STOCK_WARM))
    return not run["bundles_from_elsewhere"] or any(stocks)


def _caption(results: dict[str, Any]) -> str:
    profiles = ", ".join(f"`{name}`" for name in results["profiles"])
    emulation = f"emulated, by {profiles}" if profiles else "no emulation"
    return f"On {results['hardware']['gpu']}; {emulation}."


def _figures_table(shapes: dict[str, Rounds]) -> str:
    found = [figures(rounds) for rounds in shapes.values()]
    rows = [
        (title, *(f"{each[name]:.3g}" if name in each else "" for each in found), target)
        for name, (title, target) in _TARGETS.items()
    ]
    return grid(("Figure", *(f"`{shape}`" for shape in shapes), "Target"), rows)


def phases_table(results: dict[str, Any]) -> str:
    """Of the starts from a bundle, on the machine that made it."""
    own = {n for n, run in enumerate(results["runs"]) if not run["bundles_from_elsewhere"]}
    timelines = {
        shape: [s["phases"] for s in rounds.get(BUNDLE, []) if s["run"] in own and "phases" in s]
        for shape, rounds in results["shapes"].items()
    }
    names = dict.fromkeys(name for each in timelines.values() for one in each for name in one)
    rows = [
        (f"`{shape}`", *(f"{median(one.get(name, 0) for one in each):.1f}" for name in names))
        for shape, each in timelines.items()
        if each
    ]
    titles = ("Median seconds", *(f"`{name}`" for name in names))
    return f"{_caption(results)}\n\n{grid(titles, rows)}"


def _conditions(run: dict[str, Any], shapes: dict[str, Rounds]) -> str:
    cores = {name: n for r in shapes.values() for name in STARTS for n in _all(r, name, "cores")}
    listed = ", ".join(f"{name} {cores[name]}" for name in STARTS if name in cores)
    if len(counts := set(cores.values())) == 1:
        listed = str(*counts)
    order = "side by side with a fixed KV cache" if run["side_by_side"] else "one at a time"
    cache = "in" if run["cached"] else "out of"
    origin = " The bundles were made on another machine." * run["bundles_from_elsewhere"]
    return (
        f"Starts ran {order}, with the checkpoint {cache} the page cache. Cores: {listed}.{origin}"
    )
