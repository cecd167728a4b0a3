"""The production benchmark's tables."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.production.arms import GOLD_AGAIN, UNEMULATED
from benchmarks.production.cases import (
    CASES,
    FEW,
    MANY,
    POISSON,
    POISSON_LOAD,
    STEADY,
    TRAFFIC,
    Case,
)
from benchmarks.production.deployments import DEPLOYMENTS
from benchmarks.production.summary import COUNTED, WAITS, Measured, best_stock, p99, ratio, typical
from benchmarks.tables import Titles, commands_block, grid, with_range
from vllm_cc.harness.arms import CC_AWARE, GOLD, STOCK

Document = dict[str, Any]
Column = Callable[[Measured], str]
_WITHIN_ROUNDS = "A ratio is the median and range within rounds."
_MOST_OF_THE_CACHE = 0.03
_TITLES: Titles = {
    "steady_vs_gold": ("Ours over gold", "At least 1"),
    "steady_bridge_tax": ("Share lost to the bridge", "At most 0.03"),
    "steady_launches_per_step": ("Launches a step", "At most 8"),
    "steady_uploads_per_step": ("Uploads a step", "At most 1"),
    "steady_downloads_per_step": ("Downloads a step", "At most 1.1"),
    "traffic_vs_gold": ("Ours over gold", "At least 1"),
    "traffic_vs_best_stock": ("Ours over best stock", "At least 1.1"),
    "traffic_bridge_tax": ("Share lost to the bridge", "At most 0.05"),
    "ttft_p99_vs_gold": ("p99 first token over gold's", "At most 1.1"),
}


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _ratio(measured: Measured, arm: str, base: str | None) -> str:
    return with_range(found, ".2f") if (found := ratio(measured, arm, base)) else ""


def _over(base: str) -> Column:
    return lambda measured: _ratio(measured, CC_AWARE, base)


def _typical(arm: str, name: str, style: str) -> Column:
    return lambda measured: _number(typical(measured, arm, name), style)


def _steady_count(name: str) -> Column:
    return lambda measured: _number(measured.get("per_step", {}).get(name), ".2f")


def _waits(name: str) -> Column:
    def cell(measured: Measured) -> str:
        arms = [arm for arm in (CC_AWARE, GOLD) if arm in measured["rounds"][0]]
        return " / ".join(f"{p99(measured, arm, name):,.0f}" for arm in arms)

    return cell


def _gpu_busy(measured: Measured) -> str:
    """The rest of a step is the host's."""
    times = [[typical(measured, arm, n) for n in ("gpu_ms", "step_ms")] for arm in (CC_AWARE, GOLD)]
    return " / ".join(f"{min(gpu / step, 1):.0%}" for gpu, step in times if gpu and step)


_SPEEDS: dict[str, Column] = {
    "Gold, tokens/s": _typical(GOLD, "tokens_per_s", ",.0f"),
    "Ours over gold": _over(GOLD),
    "Ours over stock": _over(STOCK),
    "Ours over best stock": lambda measured: _ratio(measured, CC_AWARE, best_stock(measured)),
    "Ours over ours unemulated": _over(UNEMULATED),
    "Gold over itself": lambda measured: _ratio(measured, GOLD_AGAIN, GOLD),
    "GPU busy: ours / gold": _gpu_busy,
}


def steady_table(document: Document) -> str:
    columns = _SPEEDS | {f"Our {name} a step": _steady_count(name) for name in COUNTED}
    rows = [
        _where(shape, case) | {title: cell(measured) for title, cell in columns.items()}
        for shape, case, measured in _cases(document, STEADY)
    ]
    return _section(document, _WITHIN_ROUNDS, ("steady",), rows, STEADY)


def traffic_table(document: Document) -> str:
    titles = [f"p99 first token {who}, ms: ours / gold" for who in ("at the start", "later")]
    columns = _SPEEDS | dict(zip(titles, map(_waits, WAITS), strict=True))
    columns |= {f"Our {n} a step": _typical(CC_AWARE, f"{n}_per_step", ".1f") for n in COUNTED[:2]}
    rows = [
        _where(shape, case)
        | {title: cell(measured) for title, cell in columns.items()}
        | (dict.fromkeys(_SPEEDS, "") if case == POISSON else {})
        for shape, case, measured in _cases(document, TRAFFIC)
    ]
    caption = f"{_WITHIN_ROUNDS} A p99 is over the requests of all rounds."
    return _section(document, caption, ("traffic", "ttft"), rows, TRAFFIC)


def profile_table(document: Document) -> str:
    """For a profile that has no targets."""
    rows = [
        _where(shape, case) | {title: cell(measured) for title, cell in _SPEEDS.items()}
        for shape, case, measured in _cases(document, (FEW, MANY))
    ]
    return _section(document, _WITHIN_ROUNDS, (), rows, (FEW, MANY))


def steps_table(document: Document) -> str:
    columns = {
        "Tokens/s": ("tokens_per_s", ",.0f"),
        "Step, ms": ("step_ms", ".1f"),
        "GPU busy, ms": ("gpu_ms", ".1f"),
        "Engine's CPU, ms": ("engine_ms", ".1f"),
        "API server's CPU, ms": ("frontend_ms", ".1f"),
        "Launches": ("launches_per_step", ".1f"),
    }
    table = _grid(
        _where(shape, case)
        | {"Arm": f"`{arm}`"}
        | {title: _typical(arm, *how)(measured) for title, how in columns.items()}
        for shape, case, measured in _cases(document, CASES.values())
        for arm in measured["rounds"][0]
        if arm != GOLD_AGAIN
    )
    caption = (
        "A step's mean over a whole run, its first prompts included. CPU time includes waits that "
        "spin, so the host limits a step only where the GPU is busy for less than all of it."
    )
    return f"{caption}\n\n{table}"


def servers_table(document: Document) -> str:
    columns = {
        "KV cache, tokens": ("kv_tokens", ",.0f"),
        "Capture, s": ("capture_s", ".0f"),
        "All GPU memory, MiB": ("gpu_memory_mib", ",.0f"),
    }
    latest = {
        (shape, arm): facts
        for shape, _, measured in _cases(document, CASES.values())
        for arm, facts in measured["servers"].items()
    }
    table = _grid(
        {"Shape": f"`{shape}`", "Arm": f"`{arm}`"}
        | {title: _number(facts.get(name), style) for title, (name, style) in columns.items()}
        for (shape, arm), facts in latest.items()
    )
    return f"The servers started together, and a flag gave each arm the same KV cache.\n\n{table}"


def graph_costs_table(document: Document) -> str:
    """Each figure is the worst of a shape's cases."""

    def pairs(shape: str, name: str) -> list[tuple[float, float]]:
        found = (measured["servers"] for measured in document["shapes"].get(shape, {}).values())
        both = ([servers.get(arm, {}).get(name) for arm in (CC_AWARE, GOLD)] for servers in found)
        return [(ours, gold) for ours, gold in both if ours and gold]

    def row(shape: str) -> dict[str, str]:
        captures, memory = pairs(shape, "capture_s"), pairs(shape, "gpu_memory_mib")
        ours, gold = max(captures, key=lambda pair: pair[0] / pair[1])
        extra_mib = max((max(0, used - golds) for used, golds in memory), default=None)
        cache_gib = extra_mib and extra_mib / 1024 / _MOST_OF_THE_CACHE
        return {
            "Shape": f"`{shape}`",
            "Capture, s: ours / gold": f"{ours:.0f} / {gold:.0f} ({ours / gold:.2f})",
            "GPU memory beyond gold's, MiB": _number(extra_mib, ",.0f"),
            f"That is {_MOST_OF_THE_CACHE:.0%} of a KV cache of, GiB": _number(cache_gib, ".0f"),
        }

    return _grid(row(shape) for shape in DEPLOYMENTS if pairs(shape, "capture_s"))


def best_stock_table(document: Document) -> str:
    """Cases of a shape that found the same share a row."""
    alike: dict[tuple[str, str, str], list[tuple[str, str]]] = {}
    for shape, case, measured in _cases(document, CASES.values()):
        if best := measured.get("best_stock"):
            others = ", ".join(f"`{arm}`" for arm in best["among"] if arm != best["arm"])
            found = str(case), _ratio(measured, best["arm"], STOCK)
            alike.setdefault((shape, best["arm"], others), []).append(found)
    return _grid(
        {
            "Shape": f"`{shape}`",
            "Cases": "; ".join(case for case, _ in found),
            "Best stock": f"`{arm}`",
            "Over stock": "; ".join(gain for _, gain in found if gain),
            "Also tried": others,
        }
        for (shape, arm, others), found in alike.items()
    )


def _section(
    document: Document,
    caption: str,
    prefixes: tuple[str, ...],
    rows: list[dict[str, str]],
    cases: Iterable[Case],
) -> str:
    if not rows:
        return ""
    emulation = f"emulated, by `{', '.join(document['profiles'])}`" if document["profiles"] else ""
    covers = {name: text for name, text in document["covers"].items() if name.startswith(prefixes)}
    headlines = _grid(
        {"Figure": title, "Worst case": f"{document['headline'][name]:g}", "Target": target}
        for name, (title, target) in _TITLES.items()
        if name in covers
    )
    commands = [measured["command"] for _, _, measured in _cases(document, cases)]
    parts = [
        f"On {document['hardware']['gpu']}; {emulation or 'no emulation'}. {caption}",
        headlines,
        _coverage(covers),
        _grid(rows),
        commands_block(commands),
    ]
    return "\n\n".join(filter(None, parts))


def _coverage(covers: dict[str, str]) -> str:
    """Figures that are of the same cases share a sentence."""
    titles: dict[str, list[str]] = {}
    for name, text in covers.items():
        titles.setdefault(text, []).append(_TITLES[name][0].lower())
    if len(titles) == 1:
        return f"These are of {next(iter(titles))}"
    return "\n".join(f"- For {' and '.join(each)}: {text}" for text, each in titles.items())


def _grid(rows: Iterable[dict[str, str]]) -> str:
    """Without the columns that are empty."""
    listed = list(rows)
    header = [title for title in next(iter(listed), {}) if any(row[title] for row in listed)]
    return grid(header, [[row[title] for title in header] for row in listed]) if listed else ""


def _where(shape: str, case: Case) -> dict[str, str]:
    poisson = f"Poisson, {POISSON_LOAD:.0%} of gold's capacity"
    requests = poisson if case == POISSON else f"{case.requests}, {case.kind}"
    return {"Shape": f"`{shape}`", "Requests": requests}


def _cases(document: Document, cases: Iterable[Case]) -> Iterator[tuple[str, Case, Measured]]:
    for shape in DEPLOYMENTS:
        for case in cases:
            if measured := document["shapes"].get(shape, {}).get(str(case)):
                yield shape, case, measured
