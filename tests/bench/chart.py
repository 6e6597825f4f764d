"""Draws performance.svg from the first table of docs/operate/performance.md."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs/operate"
LEFT, ROW, TOP, PER_RATIO = 370, 24, 34, 170


def rows() -> list[tuple[str, float, float]]:
    """The work, ratio and target of each row that has a target."""
    page = (DOCS / "performance.md").read_text()
    table = page[page.index("| Work |") :].split("\n\n")[0].splitlines()[2:]
    cells = [[cell.strip() for cell in line.split("|")] for line in table]
    return [(row[1].replace("`", ""), float(row[5]), float(row[6])) for row in cells if row[6]]


def x(ratio: float) -> int:
    return LEFT + round(ratio * PER_RATIO)


def bar(y: int, work: str, ratio: float, target: float) -> str:
    colour = "#2b7bba" if ratio <= target else "#d9822b"
    return (
        f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(work)}</text>'
        f'<rect x="{LEFT}" y="{y}" width="{x(ratio) - LEFT}" height="16" fill="{colour}"/>'
        f'<path d="M{x(target)} {y - 2}v20" stroke="#000" stroke-width="2"/>'
        f'<text x="{x(max(ratio, target)) + 6}" y="{y + 13}">{ratio:.2f}</text>'
    )


def main() -> None:
    figures = rows()
    width = x(max(max(ratio, target) for _, ratio, target in figures)) + 50
    height = TOP + ROW * len(figures)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{x(1)}" y="18" text-anchor="middle">as fast as the peer</text>',
        f'<path d="M{x(1)} 24V{height}" stroke="#bbb"/>',
        *(bar(TOP + ROW * index, *figure) for index, figure in enumerate(figures)),
        "</svg>\n",
    ]
    (DOCS / "performance.svg").write_text("\n".join(lines))


main()
