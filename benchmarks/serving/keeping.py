"""How `--keep` adds a run to an earlier one of the same name."""

from typing import Any

from vllm_cc.errors import CcError

Run = dict[str, Any]


def require_alike(earlier: Run, run: Run) -> None:
    for name in ("model", "device"):
        if earlier[name] != run[name]:
            raise CcError(f"--keep: the earlier run's {name} is {earlier[name]}, not {run[name]}")
    for name, costs in run["profiles"].items():
        if earlier["profiles"].get(name, costs) != costs:
            raise CcError(f"--keep: the earlier run had other costs under the name {name}")


def merged(earlier: Run, run: Run) -> Run:
    """A case that runs again loses all its earlier arms, so that rivals share their rounds."""
    repeated = {_case(each) for each in run["rounds"] if each["arms"]}
    kept = {
        part: [each for each in earlier[part] if _case(each) not in repeated]
        for part in ("rounds", "summary")
    }
    if not kept["rounds"]:
        return run
    return (
        run
        | {part: kept[part] + run[part] for part in kept}
        | {part: earlier[part] | run[part] for part in ("arms", "profiles", "failures")}
        | {"tokens_checked": earlier["tokens_checked"] and run["tokens_checked"]}
        | {"earlier_commands": [*earlier.get("earlier_commands", []), earlier["command"]]}
    )


def _case(row: dict[str, Any]) -> tuple[str, int]:
    return row["workload"], row["concurrency"]
