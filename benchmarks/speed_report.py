"""The table and the plot of benchmarks/speed.py."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from xml.sax.saxutils import escape

from bench import Timing
from runs import median_and_range


@dataclass
class Row:
    """Braid against one peer. Each list has an entry for each round."""

    name: str
    braid: list[Timing] = field(default_factory=list)
    peer: list[Timing] = field(default_factory=list)
    product_shares: list[float] = field(default_factory=list)
    instruction_shares: list[float] = field(default_factory=list)

    def add(self, braid: Timing, ceilings: tuple[float, float], peer: Timing) -> None:
        self.braid.append(braid)
        self.peer.append(peer)
        self.product_shares.append(braid.rate / ceilings[0])
        self.instruction_shares.append(braid.rate / ceilings[1])

    @property
    def ratios(self) -> list[float]:
        return [ours.rate / theirs.rate for ours, theirs in zip(self.braid, self.peer, strict=True)]

    def latest(self) -> str:
        return (
            f"{self.name}: {self.braid[-1].rate:,.0f} a second, {self.ratios[-1]:.2f} times the peer's,"
            f" {self.product_shares[-1]:.0%} of the ceiling, on {self.braid[-1].mode}"
        )


def table(rows: list[Row]) -> str:
    lines = [
        "| Workload | Tokens/s | Speed over the peer's | Of the product ceiling | Of the instruction ceiling"
        " | Peak, MiB: Braid, peer | The peer's mode |",
        "| --- " * 7 + "|",
    ]
    for row in rows:
        peaks = (max(timing.peak_bytes for timing in side) / 2**20 for side in (row.braid, row.peer))
        lines.append(
            f"| {row.name} | {median(timing.rate for timing in row.braid):,.0f}"
            f" | {median_and_range(row.ratios, '.2f')}"
            f" | {median_and_range(row.product_shares, '.0%')} | {median(row.instruction_shares):.0%}"
            f" | {', '.join(f'{peak:,.0f}' for peak in peaks)} | {row.peer[-1].mode} |"
        )
    return "\n".join(lines)


def plot(rows: list[Row]) -> str:
    """A bar for each median ratio, with a line over its range, and one down the plot at the peer's speed."""
    left, width, top, step = 130, 480, 34, 22
    scale = width / max(1, *(max(row.ratios) for row in rows))
    bottom = top + step * len(rows)
    parts = ['<text x="10" y="20" font-weight="bold">Speed over PyTorch DDP in its fastest mode</text>']
    for y, row in zip(range(top, bottom, step), rows, strict=True):
        low, high = (left + scale * pick(row.ratios) for pick in (min, max))
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect x="{left}" y="{y}" width="{scale * median(row.ratios):.0f}" height="17" fill="#5fa8c4"/>',
            f'<path d="M{low:.0f} {y + 8}H{high:.0f}" stroke="black"/>',
            f'<text x="{high + 6:.0f}" y="{y + 13}">{median(row.ratios):.2f}</text>',
        ]
    parts.append(
        f'<path d="M{left + scale:.0f} {top - 4}V{bottom}" stroke="#c9763c" stroke-dasharray="4 3"/>'
    )
    size = f'width="{left + width + 50}" height="{bottom + 8}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])


def write_section(page: Path, name: str, rows: list[Row]) -> None:
    """Replaces what lies between the two marks of that name on the page, and the plot beside it."""
    opening, closing = f"<!-- speed: {name} -->", f"<!-- end: {name} -->"
    picture = f"speed-{name}.svg"
    section = f"{opening}\n{table(rows)}\n\n![The table's ratios]({picture})\n{closing}"
    marked = f"{re.escape(opening)}.*?{re.escape(closing)}"
    text, found = re.subn(marked, lambda _: section, page.read_text(), flags=re.DOTALL)
    if not found:
        raise SystemExit(f"{page} has no place for {name}; add the lines {opening} and {closing}")
    page.with_name(picture).write_text(plot(rows))
    page.write_text(text)
