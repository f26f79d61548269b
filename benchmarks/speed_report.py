"""The table and the plot of benchmarks/speed.py."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.saxutils import escape

COLOURS = {"Braid": "#1f6f8b", "PyTorch": "#c9763c", "DeepSpeed": "#8a8f98"}


@dataclass
class Result:
    """One engine in one mode, over the rounds. Each share is of its own round's ceiling."""

    engine: str
    mode: str
    rates: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


@dataclass
class Match:
    """Braid against one or more peers."""

    braid: Result
    peers: list[Result]


def table(matches: list[Match]) -> str:
    lines = [
        "| Engine | Mode | Tokens/s | Range | Of the ceiling | Peak, MiB | Braid's speed over it |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for match in matches:
        for result in [match.braid, *match.peers]:
            ratio = "" if result is match.braid else f"**{match.braid.rate / result.rate:.2f}**"
            lines.append(
                f"| {result.engine} | {result.mode} | {result.rate:,.0f}"
                f" | {min(result.rates):,.0f} to {max(result.rates):,.0f}"
                f" | {statistics.median(result.shares):.0%} | {result.peak_bytes / 2**20:,.0f} | {ratio} |"
            )
    return "\n".join(lines)


def plot(title: str, matches: list[Match]) -> str:
    """A bar for each median, with a line over its range."""
    left, width, row = 330, 380, 22
    scale = width / max(max(result.rates) for match in matches for result in [match.braid, *match.peers])
    parts = [f'<text x="10" y="20" font-weight="bold">{escape(title)}</text>']
    y = 34
    for match in matches:
        for result in [match.braid, *match.peers]:
            low, high = (left + scale * pick(result.rates) for pick in (min, max))
            parts += [
                f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">'
                f"{escape(f'{result.engine}: {result.mode}')}</text>",
                f'<rect x="{left}" y="{y}" width="{scale * result.rate:.0f}" height="17"'
                f' fill="{COLOURS[result.engine]}"/>',
                f'<path d="M{low:.0f} {y + 8}H{high:.0f}" stroke="black"/>',
                f'<text x="{high + 6:.0f}" y="{y + 13}">{result.rate:,.0f}</text>',
            ]
            y += row
        y += row // 2
    size = f'width="{left + width + 60}" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


def write_section(page: Path, name: str, title: str, matches: list[Match]) -> None:
    """Replaces what lies between the two marks of that name on the page, and the plot beside it."""
    picture = page.with_name(f"speed-{name}.svg")
    opening, closing = f"<!-- speed: {name} -->", f"<!-- end: {name} -->"
    section = f"{opening}\n{title}:\n\n{table(matches)}\n\n![The table's speeds]({picture.name})\n{closing}"
    text, found = re.subn(f"{opening}.*?{closing}", lambda _: section, page.read_text(), flags=re.DOTALL)
    if not found:
        raise SystemExit(f"{page} has no place for {name}; add the lines {opening} and {closing}")
    picture.write_text(plot(title, matches))
    page.write_text(text)
