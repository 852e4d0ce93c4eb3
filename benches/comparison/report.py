"""The results as a Markdown table and as JSON."""

import json
from collections import Counter
from collections.abc import Sequence

from .results import Cell, Result
from .rows import size_name


def markdown(
    results: Sequence[Result], names: Sequence[str], machine: str, notes: Sequence[str]
) -> str:
    header = ["case", "size", "unit", *names, "best peer", "ratio", "target", "verdict"]
    table = [header, ["---"] * len(header)]
    for result in results:
        row = result.row
        table.append(
            [str(row.case), size_name(row.size), row.case.unit.replace("us", "µs")]
            + [_cell(result.cells.get(name, Cell())) for name in names]
            + [result.best_peer or "", f"{result.ratio:.2f}×" if result.ratio else ""]
            + [f"{row.target:g}×", result.verdict]
        )
    verdicts = Counter(result.verdict for result in results)
    lines = [
        f"{machine}.",
        "",
        "Medians, with the least and greatest sample. The ratio is the best peer's time over ours.",
        "",
        *(f"| {' | '.join(cells)} |" for cells in table),
        "",
        "Rows: "
        + ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items()))
        + ".",
    ]
    if any(result.row.case.kind not in ("host", "heap") for result in results):
        lines += [
            "",
            "Large ratios come from not making a shared GPU change process. "
            "The `work` and `halo` rows are what an application sees.",
        ]
    if notes:
        lines += ["", *(f"- {note}" for note in notes)]
    return "\n".join(lines) + "\n"


def as_json(results: Sequence[Result], machine: str, notes: Sequence[str]) -> str:
    rows = [
        {
            **vars(result.row.case),
            "size": result.row.size,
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
