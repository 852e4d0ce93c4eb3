"""The results as a Markdown table and as JSON."""

import json
import math
from collections import Counter
from collections.abc import Sequence

from .machine import NEAR_US
from .results import FLOOR_FACTOR, FLOOR_MARGIN_US, US, WITHOUT_MPS, Cell, Result
from .rows import FAR, NEAR, size_name

_STATES = {
    None: "",
    NEAR: f"**Near cores**: a flag crosses in under {NEAR_US} µs. ",
    FAR: f"**Far cores**: a flag takes {NEAR_US} µs or more. ",
}
_SCALE_MODES = {
    "memory": ("shared memory per rank", "ranks"),
    "pair": ("a pair's lat 8 B, the rest asleep", "ranks"),
    "poll": ("an idle poll", "ranks"),
    "waiting": ("CPU of a waiting rank", "ranks"),
    "posted": ("a message among posted receives", "waiting"),
    "unexpected": ("a message among unexpected ones", "waiting"),
}


def markdown(
    results: Sequence[Result], names: Sequence[str], machine: str, notes: Sequence[str]
) -> str:
    scale = [result for result in results if result.row.case.kind == "scale"]
    # A state that the cores never took for a row leaves nothing to show.
    raced = [
        result
        for result in results
        if result.row.case.kind != "scale"
        and any(cell.samples or cell.failure for cell in result.cells.values())
    ]
    verdicts = Counter(result.verdict for result in raced + scale)
    shown = {(result.row.case, result.row.size) for result in raced + scale}
    if unseen := {(result.row.case, result.row.size) for result in results} - shown:
        verdicts["with no sample"] = len(unseen)
    lines = [
        f"{machine}. Medians, with the least and greatest sample.",
        "",
        *(line for state in _STATES for line in _race_table(raced, names, state)),
        *(_scale_table(scale) if scale else []),
        "Rows: "
        + ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
        + ".",
    ]
    if any(result.row.case.kind not in ("host", "heap") for result in raced):
        lines += [
            "",
            "Without MPS, large ratios come from not making a shared GPU change process, "
            "so quote a row with its MPS twin. "
            "The `work` and `halo` rows are what an application sees.",
        ]
    if notes:
        lines += ["", *(f"- {note}" for note in notes)]
    return "\n".join(lines) + "\n"


def _worst_first(result: Result) -> float:
    return 0 if result.cells.get(US, Cell()).failure else result.ratio or math.inf


def _race_table(results: Sequence[Result], names: Sequence[str], cores: str | None) -> list[str]:
    results = sorted((result for result in results if result.row.cores == cores), key=_worst_first)
    if not results:
        return []
    names = [
        name for name in [*names, WITHOUT_MPS] if any(name in result.cells for result in results)
    ]
    rows = [
        [str(result.row.case), size_name(result.row.size), _unit(result)]
        + [_cell(result.cells.get(name, Cell())) for name in names]
        + [result.best_peer or "", f"{result.ratio:.2f}×" if result.ratio else ""]
        + [f"{result.row.target:g}×" if result.row.target else "", result.verdict]
        for result in results
    ]
    return _table(
        f"{_STATES[cores]}The ratio is the best peer's time over ours, and the worst is first. "
        "A row that is not behind is also reached within "
        f"{FLOOR_FACTOR - 1:.0%} or {FLOOR_MARGIN_US * 1000:g} ns of its floor.",
        ["case", "size", "unit", *names, "best peer", "ratio", "target", "verdict"],
        rows,
    )


def _scale_table(results: Sequence[Result]) -> list[str]:
    rows = []
    for result in results:
        row = result.row
        what, counted = _SCALE_MODES[row.case.mode]
        most = f"≤ {row.target:g}{'×' if row.base else ' ' + _unit(result)}" if row.target else ""
        ours, growth = _cell(result.cells.get(US, Cell())), _cell(result.growth)
        size = f"{row.size:,} {counted}"
        rows.append([what, size, _unit(result), ours, growth, most, result.verdict])
    return _table(
        "Growth is the value over that at the least size, in the same launch.",
        ["scale", "size", "unit", US, "growth", "target", "verdict"],
        rows,
    )


def _table(caption: str, header: list[str], rows: list[list[str]]) -> list[str]:
    table = [header, ["---"] * len(header), *rows]
    return [caption, "", *(f"| {' | '.join(cells)} |" for cells in table), ""]


def _unit(result: Result) -> str:
    return result.row.case.unit.replace("us", "µs")


def as_json(results: Sequence[Result], machine: str, notes: Sequence[str]) -> str:
    rows = [
        {
            **vars(result.row.case),
            "size": result.row.size,
            "cores": result.row.cores,
            "unit": result.row.case.unit,
            "contestants": {
                name: {
                    "median": cell.median,
                    "min": min(cell.samples, default=None),
                    "max": max(cell.samples, default=None),
                    **vars(cell),
                }
                for name, cell in result.cells.items()
            },
            "best_peer": result.best_peer,
            "ratio": result.ratio,
            "growth": result.growth.median,
            "target": result.row.target,
            "verdict": result.verdict,
        }
        for result in results
    ]
    return json.dumps({"machine": machine, "notes": list(notes), "rows": rows}, indent=1) + "\n"


def _cell(cell: Cell) -> str:
    if cell.median is None:
        return cell.failure or ""
    return f"{_number(cell.median)} ({_number(min(cell.samples))}–{_number(max(cell.samples))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
