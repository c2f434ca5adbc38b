"""Draw docs/speed.svg from the first table of docs/performance.md.

python benchmarks/chart.py
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, UNIT, ROW, TOP = 200, 130, 44, 44  # in pixels; UNIT is the length of llama.cpp's own speed
COLOURS = {"Prefill": "#1a66c9", "Decode": "#e08600"}


def ratios() -> list[tuple[str, float, float]]:
    table = re.search(r"^\| File \|.*?\n\n", (DOCS / "performance.md").read_text(), re.M | re.S)[0]
    rows = [[cell.strip() for cell in line.split("|")] for line in table.strip().splitlines()[2:]]
    return [(row[1], float(row[3]), float(row[5])) for row in rows]


def main() -> None:
    rows = ratios()
    width, bottom = round(LEFT + UNIT * max(max(row[1:]) for row in rows)) + 60, TOP + ROW * len(rows)
    parts = [f'<rect width="{width}" height="{bottom + 26}" fill="#fff"/>']
    parts.append('<text x="12" y="24" font-weight="bold">Tokens a second, as a multiple of llama.cpp</text>')
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = width - 170 + 80 * index
        parts.append(
            f'<rect x="{x}" y="13" width="12" height="12" fill="{colour}"/><text x="{x + 17}" y="24">{name}</text>'
        )
    for index, (name, *values) in enumerate(rows):
        y = TOP + ROW * index
        parts.append(f'<text x="{LEFT - 10}" y="{y + 21}" text-anchor="end">{escape(name)}</text>')
        for top, value, colour in zip((y, y + 17), values, COLOURS.values(), strict=True):
            parts.append(f'<rect x="{LEFT}" y="{top}" width="{UNIT * value:.0f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + UNIT * value + 6:.0f}" y="{top + 12}">{value:.2f}&#215;</text>')
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle">llama.cpp</text>')
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 26}" {style}>'
    (DOCS / "speed.svg").write_text("\n".join([opening, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
