"""A run as one table with notes, for a terminal or as Markdown."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console, JustifyMethod
from rich.table import Table

from vllm_cc.bench.summary import AGAIN, Round, Run, key_of, server_of, title_of
from vllm_cc.bench.sweeps import highest_rates
from vllm_cc.bench.verdicts import FASTER, SLOWER, THROUGHPUT, TIE, measures_of, typical, verdicts
from vllm_cc.harness.arms import Arm
from vllm_cc.harness.tables import grid, with_range
from vllm_cc.harness.tunings import TUNINGS

TITLES = {
    THROUGHPUT: "tokens/s",
    "median_ttft_ms": "TTFT, ms",
    "p99_ttft_ms": "p99 TTFT",
    "median_tpot_ms": "TPOT, ms",
    "median_e2el_ms": "latency, ms",
    "goodput_per_s": "goodput/s",
    "step_ms": "step, ms",
}
_COLOURS = {FASTER: "green", SLOWER: "red"}
_WIDEST_SHOWN = 9.99
# A figure, and under or beside it how it compares.
Cell = tuple[str, str]


def show(run: Run, more_notes: Sequence[str] = ()) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    columns = _columns(run)
    table = Table(box=None, pad_edge=False)
    for title in ("", *(TITLES[name] for name in columns), "verdict"):
        justify: JustifyMethod = "right" if title in TITLES.values() else "left"
        table.add_column(title, justify=justify, overflow="fold")
    for case, arm, cells in _rows(run, columns):
        if case:
            table.add_row(case, style="bold")
        texts = ("\n".join(filter(None, cell)) for cell in cells)
        table.add_row(f"  {arm}", *texts, style=_COLOURS.get(cells[-1][0].partition(" ")[0]))
    if run["summary"]:
        console.print(table, "")
    for line in [caption(run), *notes(run), *more_notes]:
        console.print(line, soft_wrap=True)


def markdown(run: Run, more_notes: Sequence[str] = ()) -> str:
    columns = _columns(run)
    lines = [
        [case, arm, *(f"{first} ({second})" if second else first for first, second in cells)]
        for case, arm, cells in _rows(run, columns)
    ]
    table = grid(["load", "arm", *(TITLES[name] for name in columns), "verdict"], lines)
    remarks = "\n".join(f"- {note.strip()}" for note in [*notes(run), *more_notes])
    commands = "\n".join([*run.get("earlier_commands", []), run["command"]])
    # GitHub would take <hidden> for a tag.
    text = "\n\n".join(filter(None, [caption(run), table, remarks])).replace("<", "&lt;")
    return f"{text}\n\n```sh\n{commands}\n```"


def caption(run: Run) -> str:
    counts = sorted({row["rounds"] for row in run["summary"]} or {0})
    rounds = " or ".join(map(str, counts)) + (" round" if counts == [1] else " rounds")
    is_emulated = {arm.partition("@")[2] for arm in run["arms"]} - {"", "none"}
    emulation = "; an arm with @ is emulated" if is_emulated else ""
    return f"{run['model']} on {run['device']}, {rounds}{emulation}."


def notes(run: Run) -> Iterator[str]:
    judged = list(verdicts(run))
    if judged:
        yield "± is the noise. A change inside it is a tie, and more rounds narrow it."
    if "CPU preview" in run["device"]:
        yield "The CPU preview's speed says nothing of a GPU's."
    for found in highest_rates(run):
        goals = " and ".join(f"{_spelled(name)} ≤ {ms:g} ms" for name, ms in found["goals"].items())
        rate = f"up to {found['rate']:g} requests/s" if found["rate"] else "at no rate"
        more = ", the highest tried" if found["all_met"] else ""
        yield f"{title_of(key_of(found))}: {found['arm']} meets {goals} {rate}{more}."
    for best in run.get("best_stock", []):
        flags = " ".join(TUNINGS[name] for name in Arm(best["arm"].partition("@")[0]).tunings)
        yield f"{title_of(key_of(best))}: the best stock is {best['arm']} ({flags or 'no flags'})."
    for row in run["summary"]:
        who = f"{title_of(key_of(row))}: {row['arm']}"
        if "vs_best_stock" in row:
            yield f"{who} has {with_range(row['vs_best_stock'], '.2f')} of the best stock's speed."
        if "bridge_tax" in row:
            yield f"{who} loses {with_range(row['bridge_tax'], '.1%')} to the emulated bridge."
        if failed := row.get("failed_requests", [0])[-1]:
            count = f"up to {failed:g} of {row['requests'][0]:g} requests"
            yield f"{title_of(key_of(row))}: {count} failed on {row['arm']}, and are not timed."
    for arm, why in run["failures"].items():
        yield f"{arm} FAILED: {why}"
    if "unfinished" in run:
        yield "This run is unfinished. The same command resumes it."


def _columns(run: Run) -> list[str]:
    measured = {name for row in run["summary"] for name in measures_of(row)}
    measured |= {
        name for row in run["summary"] for name in ("goodput_per_s", "step_ms") & row.keys()
    }
    return [name for name in TITLES if name in measured]


def _rows(run: Run, columns: list[str]) -> Iterator[tuple[str, str, list[Cell]]]:
    """A case's title stands only in its first row."""
    judged = {(key_of(each), each["arm"]): each for each in verdicts(run)}
    for key in dict.fromkeys(map(key_of, run["summary"])):
        rows = [row for row in run["summary"] if key_of(row) == key]
        rounds = [each for each in run["rounds"] if key_of(each) == key]
        for place, row in enumerate(row for row in rows if not row["arm"].endswith(AGAIN)):
            found = judged.get((key, row["arm"]))
            repeats = [each for each in rows if server_of(each["arm"]) == row["arm"]]
            cells = [_cell(name, rounds, repeats, found) for name in columns]
            yield "" if place else title_of(key), row["arm"], [*cells, _verdict(found)]


def _cell(
    name: str, rounds: list[Round], rows: list[dict[str, Any]], judged: dict[str, Any] | None
) -> Cell:
    if not (figures := [row[name] for row in rows if name in row]):
        return "", ""
    middle = typical(rounds, rows[0]["arm"], name)
    figure = f"{middle:,.0f}" if middle >= 100 else f"{middle:.3g}"
    if name == "step_ms":
        return figure, _busy(rounds, rows[0])
    if judged and (found := judged["measures"].get(name)):
        ratio, noise = found["ratio"], found["noise"]
        # Noise is a factor: what is 25% upwards is 20% downwards.
        noise = noise / (1 + noise) if noise and ratio < 1 else noise
        return figure, f"{round(100 * (ratio - 1)):+}% {_noise(noise)}"
    # With no rival, the noise is half the range of its own runs.
    spread = max(each[2] for each in figures) - min(each[1] for each in figures)
    return figure, _noise(spread / 2 / middle) if spread and middle else ""


def _busy(rounds: list[Round], row: dict[str, Any]) -> str:
    """The host's time is that of the engine or of the API server, whichever is longer."""
    parts = {"GPU": ["gpu_ms"], "host": ["engine_ms", "frontend_ms"]}
    return ", ".join(
        f"{part} {max(found):,.1f}"
        for part, names in parts.items()
        if (found := [typical(rounds, row["arm"], name) for name in names if name in row])
    )


def _noise(noise: float | None) -> str:
    if noise is None:
        return "±?"
    return f"±{noise:.0%}" if noise <= _WIDEST_SHOWN else "±∞"


def _verdict(judged: dict[str, Any] | None) -> Cell:
    if judged is None:
        return "baseline", ""
    verdict, rival = judged["verdict"], judged["rival"]
    measures = judged["measures"]

    def where(found: str) -> str:
        titles = (TITLES[name] for name, each in measures.items() if each["verdict"] == found)
        return " and ".join(title.removesuffix(", ms") for title in titles)

    if verdict == TIE:
        changes = [f"{found} in {where(found)}" for found in (FASTER, SLOWER) if where(found)]
        return f"{TIE} with {rival}", f"but {', '.join(changes)}" if changes else ""
    remarks = []
    if measures[THROUGHPUT]["verdict"] != verdict:
        remarks.append(f"in {where(verdict)}" if where(verdict) else "more requests failed")
    if where(opposite := SLOWER if verdict == FASTER else FASTER):
        remarks.append(f"but {opposite} in {where(opposite)}")
    return f"{verdict} than {rival}", ", ".join(remarks)


def _spelled(measure: str) -> str:
    share, name, _ = measure.split("_")
    return f"{share} {name.upper()}"
