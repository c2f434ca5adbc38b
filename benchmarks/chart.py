"""Draw docs/speed.svg from the first table of docs/performance.md.

python benchmarks/chart.py
"""

import re
from collections import defaultdict
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, PANEL, BAR, ROW, TOP = 180, 330, 13, 66, 76  # in pixels
# By the table's column.
BARS = {
    4: ("Prefill, llama.cpp", "#1a66c9"),
    5: ("Prefill, ik_llama.cpp", "#8fb8ee"),
    7: ("Decode, llama.cpp", "#c96f00"),
    8: ("Decode, ik_llama.cpp", "#f3c27a"),
}


def ratios() -> dict[str, dict[str, list[float]]]:
    """By instruction set and file."""
    table = re.search(r"^\| Instructions \|.*?\n\n", (DOCS / "performance.md").read_text(), re.M | re.S)[0]
    panels = defaultdict(dict)
    for line in table.strip().splitlines()[2:]:
        cells = [cell.strip() for cell in line.split("|")]
        panels[cells[1]][cells[2]] = [float(cells[column]) for column in BARS]
    return panels


def panel(title: str, rows: list[list[float]], left: int, unit: float, bottom: int) -> list[str]:
    """`unit` is the length of a peer's own speed."""
    parts = [f'<text x="{left}" y="{TOP - 10}" font-weight="bold">{escape(title)}</text>']
    for row, values in enumerate(rows):
        for bar, (value, (_, colour)) in enumerate(zip(values, BARS.values(), strict=True)):
            y = TOP + ROW * row + (BAR + 1) * bar
            parts.append(f'<rect x="{left}" y="{y}" width="{unit * value:.0f}" height="{BAR}" fill="{colour}"/>')
            parts.append(f'<text x="{left + unit * value + 5:.0f}" y="{y + 11}">{value:.1f}&#215;</text>')
    parts.append(f'<path d="M{left + unit:.0f} {TOP - 4}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>')
    parts.append(f'<text x="{left + unit:.0f}" y="{bottom + 16}" text-anchor="middle">the peer</text>')
    return parts


def main() -> None:
    panels = ratios()
    files = list(next(iter(panels.values())))
    unit = (PANEL - 60) / max(max(values) for rows in panels.values() for values in rows.values())
    width, bottom = LEFT + PANEL * len(panels), TOP + ROW * len(files)
    parts = [f'<rect width="{width}" height="{bottom + 26}" fill="#fff"/>']
    parts.append('<text x="12" y="20" font-weight="bold">Tokens a second, as a multiple of each peer</text>')
    for index, (name, colour) in enumerate(BARS.values()):
        x = 12 + 170 * index
        parts.append(f'<rect x="{x}" y="30" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="41">{name}</text>')
    for row, name in enumerate(files):
        parts.append(f'<text x="{LEFT - 10}" y="{TOP + ROW * row + 32}" text-anchor="end">{escape(name)}</text>')
    for index, (title, rows) in enumerate(panels.items()):
        parts += panel(title, [rows[name] for name in files], LEFT + PANEL * index, unit, bottom)
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 26}" {style}>'
    (DOCS / "speed.svg").write_text("\n".join([opening, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
