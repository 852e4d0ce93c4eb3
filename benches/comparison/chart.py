"""Log-log SVG charts of the host rows against size."""

import math
from collections.abc import Sequence
from html import escape

from .results import FLOOR, US, Result
from .rows import Case, size_name

_WIDTH, _HEIGHT = 800, 460
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 630, 60, 410
_COLOURS = {US: "#d55e00", "openmpi": "#0072b2", "ucx": "#009e73", "mpich": "#cc79a7"}

Series = dict[str, list[tuple[int, float]]]


def charts(results: Sequence[Result], names: Sequence[str], machine: str) -> dict[str, str]:
    """The charts that have data, by file name."""
    latency = _series(results, names, "lat")
    bandwidth = _series(results, names, "bw")
    if bandwidth and FLOOR in latency:
        bandwidth["size ÷ floor latency"] = [(size, size / time) for size, time in latency[FLOOR]]
    wanted = [
        ("latency.svg", "Half round trip in µs (lower is better)", latency),
        ("bandwidth.svg", "Bandwidth in MB/s (higher is better)", bandwidth),
    ]
    return {file: _draw(title, machine, series) for file, title, series in wanted if series}


def _series(results: Sequence[Result], names: Sequence[str], mode: str) -> Series:
    series: Series = {}
    for name in names:
        for result in results:
            if result.row.case == Case("host", mode) and (median := result.median(name)):
                series.setdefault(name, []).append((result.row.size, median))
    return series


def _draw(title: str, machine: str, series: Series) -> str:
    sizes, values = zip(*(point for points in series.values() for point in points), strict=True)
    first = int(math.log2(min(sizes)))
    last = max(int(math.log2(max(sizes))), first + 1)
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1

    def x(size: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log2(size) - first) / (last - first), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(value) - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 24, title, 'font-size="16"'),
        _text(_LEFT, 44, machine, 'fill="#555"'),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "message size", 'text-anchor="middle"'),
    ]
    for size in (1 << power for power in range(first, last + 1, 2)):
        parts.append(f'<path d="M{x(size)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>')
        parts.append(
            _text(x(size), _BOTTOM + 18, size_name(size), 'text-anchor="middle" font-size="10"')
        )
    for value in (10**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y(value) + 4, f"{value:,}", 'text-anchor="end"'))
    for index, (name, points) in enumerate(series.items()):
        colour = _COLOURS.get(name, "#555")
        dashes = "none" if name in _COLOURS else "5 4"
        pen = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        line = " ".join(f"{x(size)},{y(value)}" for size, value in points)
        parts.append(f'<polyline points="{line}" {pen}/>')
        parts += [f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{colour}"/>' for s, v in points]
        legend = _TOP + 10 + 20 * index
        parts.append(f'<path d="M{_RIGHT + 12} {legend}h24" {pen}/>')
        parts.append(_text(_RIGHT + 42, legend + 4, name))
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'
