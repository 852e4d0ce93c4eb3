"""SVG charts of the host rows against size: the values, and below them our ratio to the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from .results import FLOOR, US, Result
from .rows import FAR, NEAR, Case, size_name

_WIDTH, _HEIGHT, _LEFT, _RIGHT = 800, 580, 78, 780
_LEGEND = 82
_VALUES = (104, 400)
_RATIOS = (446, 546)
_LABELS = {US: "nearwire", "openmpi": "Open MPI", "ucx": "UCX", "mpich": "MPICH"}

# A chart brings its own background, so it reads well even where the page has the other theme.
_STYLE = """<style>
.page{fill:#fff} text{fill:#1f2328} .quiet{fill:#59636e} .grid{stroke:#e1e4e8} .even{stroke:#59636e}
.nearwire{color:#d55e00} .openmpi{color:#0072b2} .ucx{color:#009e73} .mpich{color:#b8609a}
.floor{color:#1f2328}
@media (prefers-color-scheme:dark){
.page{fill:#0d1117} text{fill:#e6edf3} .quiet{fill:#9198a1} .grid{stroke:#2a313c}
.even{stroke:#9198a1} .nearwire{color:#ff8a3d} .openmpi{color:#56b4e9} .ucx{color:#2cc79b}
.mpich{color:#d891bd} .floor{color:#e6edf3}}
</style>"""

Points = list[tuple[int, float]]


def charts(results: Sequence[Result], names: Sequence[str], machine: str) -> dict[str, str]:
    """The charts that have data, by file name."""
    files = {}
    for cores in None, NEAR, FAR:
        rows = [result for result in results if result.row.cores == cores]
        for name, svg in _pair(
            rows, names, f"{machine}, {cores} cores" if cores else machine
        ).items():
            files[f"{name}-far.svg" if cores == FAR else f"{name}.svg"] = svg
    return files


def _pair(results: Sequence[Result], names: Sequence[str], machine: str) -> dict[str, str]:
    latency, bandwidth = _series(results, names, "lat"), _series(results, names, "bw")
    if bandwidth and FLOOR in latency:
        bandwidth[FLOOR] = [(size, size / time) for size, time in latency[FLOOR]]
    files = {}
    if latency:
        title = "Latency between two processes, one way, in µs (lower is better)"
        floor = "floor, with no library"
        files["latency"] = _draw(title, machine, floor, latency, _of_mode(results, "lat"))
    if bandwidth:
        title = "Bandwidth between two processes, in MB/s (higher is better)"
        floor = "floor, one message at a time"
        files["bandwidth"] = _draw(title, machine, floor, bandwidth, _of_mode(results, "bw"))
    return files


def _of_mode(results: Sequence[Result], mode: str) -> list[Result]:
    return [result for result in results if result.row.case == Case("host", mode)]


def _series(results: Sequence[Result], names: Sequence[str], mode: str) -> dict[str, Points]:
    rows = _of_mode(results, mode)
    series = {name: [(r.row.size, m) for r in rows if (m := r.median(name))] for name in names}
    return {name: points for name, points in series.items() if points}


def _spread(rows: Sequence[Result], name: str) -> Points:
    """The outline of a contestant's samples: along the least, and back along the greatest."""
    cells = [(result.row.size, result.cells[name]) for result in rows if result.median(name)]
    least = [(size, min(cell.samples)) for size, cell in cells]
    return least + [(size, max(cell.samples)) for size, cell in reversed(cells)]


@dataclass(frozen=True)
class _Axis:
    """Lays the values from `low` to `high` over two pixel positions, on a logarithmic scale."""

    low: float
    high: float
    start: float
    end: float

    def at(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + (self.end - self.start) * share, 1)

    def powers(self, base: int) -> list[float]:
        first, last = (math.log(value, base) for value in (self.low, self.high))
        return [base**power for power in range(math.ceil(first), math.floor(last) + 1)]


def _draw(
    title: str, machine: str, floor: str, series: dict[str, Points], rows: list[Result]
) -> str:
    ratios = [(result.row.size, result.ratio) for result in rows if result.ratio]
    spreads = {name: _spread(rows, name) for name in series if name != FLOOR}
    lines = [*series.values(), *spreads.values()]
    sizes, values = zip(*(point for points in lines for point in points), strict=True)
    x = _Axis(min(sizes) / 1.5, max(sizes) * 1.5, _LEFT, _RIGHT)
    low, high = min(values) / 1.5, max(values) * 1.5
    y = _Axis(min(low, high / 10), high, _VALUES[1], _VALUES[0])
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        'font-family="system-ui,sans-serif" font-size="13">',
        f"<title>{escape(title)}</title>",
        _STYLE,
        f'<rect class="page" width="{_WIDTH}" height="{_HEIGHT}" rx="8"/>',
        _text(20, 30, title, 'font-size="18" font-weight="600"'),
        _text(
            20,
            52,
            f"{machine}. Host buffers; medians, shaded from least to greatest.",
            'class="quiet"',
        ),
    ]
    for size in x.powers(4):
        parts += [f'<path class="grid" d="M{x.at(size)} {a}V{b}"/>' for a, b in (_VALUES, _RATIOS)]
        label = size_name(int(size))
        parts.append(
            _text(x.at(size), _RATIOS[1] + 19, label, 'text-anchor="middle" font-size="12"')
        )
    for value in y.powers(10):
        parts += _level(y.at(value), f"{value:,}", "grid")
    for name, outline in spreads.items():
        corners = " ".join(f"{x.at(size)},{y.at(value)}" for size, value in outline)
        shade = f'fill="currentColor" opacity="{0.25 if name == US else 0.08}"'
        parts.append(f'<polygon class="{name}" points="{corners}" {shade}/>')
    # Ours is drawn last, on top.
    for name, points in reversed(series.items()):
        parts.append(_line(name, [(x.at(size), y.at(value)) for size, value in points]))
    left = _LEFT
    for name in series:
        label = floor if name == FLOOR else _LABELS.get(name, name)
        parts += [_key(name, left), _text(left + 32, _LEGEND + 4, label)]
        left += 60 + 7 * len(label)
    return "\n".join([*parts, *_ratio_panel(x, ratios), "</svg>\n"])


def _ratio_panel(x: _Axis, ratios: Points) -> list[str]:
    values = [1, 2, *(ratio for _, ratio in ratios)]
    y = _Axis(min(values) / 1.15, max(values) * 1.15, _RATIOS[1], _RATIOS[0])
    caption = "nearwire's speed over the best peer's at each size (above 1× is ahead)"
    parts = [_text(_LEFT, _RATIOS[0] - 12, caption, 'font-weight="600"')]
    for value in y.powers(2) + ([1.5] if y.high / y.low < 6 else []):
        parts += _level(y.at(value), f"{value:g}×", "even" if value == 1 else "grid")
    for size, ratio in ratios:
        bar = f"M{x.at(size)} {y.at(1)}V{y.at(ratio)}"
        parts.append(f'<path class="{US}" d="{bar}" stroke="currentColor" stroke-width="8"/>')
    return parts


def _level(y: float, label: str, style: str) -> list[str]:
    line = f'<path class="{style}" d="M{_LEFT} {y}H{_RIGHT}"/>'
    return [line, _text(_LEFT - 8, y + 4, label, 'text-anchor="end"')]


def _line(name: str, points: Sequence[tuple[float, float]]) -> str:
    if name == FLOOR:
        # It is measured at few sizes, and a line between those would be a guess.
        marks = "".join(f"M{x - 10} {y}h20" for x, y in points)
        return f'<path class="{name}" d="{marks}" stroke="currentColor" stroke-width="3"/>'
    width, radius = (3, 3.5) if name == US else (1.5, 2)
    corners = " ".join(f"{x},{y}" for x, y in points)
    pen = f'fill="none" stroke="currentColor" stroke-width="{width}"'
    dots = "".join(f'<circle cx="{x}" cy="{y}" r="{radius}"/>' for x, y in points)
    return f'<g class="{name}" fill="currentColor"><polyline points="{corners}" {pen}/>{dots}</g>'


def _key(name: str, left: float) -> str:
    pen = f'stroke="currentColor" stroke-width="{3 if name in (US, FLOOR) else 1.5}"'
    return f'<path class="{name}" d="M{left + 4} {_LEGEND}h20" {pen}/>'


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'
