"""A row of bar charts, as SVG."""

from collections.abc import Iterator
from html import escape

from scripts.benchmarks.harness._report import Table, show

_LABELS, _PANEL, _BAR, _ROW, _TOP = 160, 210, 150, 24, 56
_OURS, _THEIRS = "#e8590c", "#adb5bd"


def bar_chart(table: Table, captions: list[str]) -> str:
    """One panel for each caption, drawn from the columns after the first. Each panel has a scale of its own."""
    width, height = _LABELS + _PANEL * len(captions), _TOP + _ROW * len(table.rows) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'role="img" font-family="system-ui, sans-serif" font-size="13" fill="#212529">',
        f"<title>{escape(table.title)}</title>",
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        *(
            _text(_LABELS - 10, _TOP + _ROW * i + 13, show(row[0]), 'text-anchor="end"')
            for i, row in enumerate(table.rows)
        ),
        *(part for column, caption in enumerate(captions, 1) for part in _panel(table, column, caption)),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _panel(table: Table, column: int, caption: str) -> Iterator[str]:
    left = _LABELS + _PANEL * (column - 1)
    yield _text(left, 24, table.columns[column], 'font-weight="600"')
    yield _text(left, 42, caption, 'font-size="11" fill="#6c757d"')
    values = {i: value for i, row in enumerate(table.rows) if isinstance(value := row[column], int | float)}
    for i, value in values.items():
        top, length = _TOP + _ROW * i, max(1, round(_BAR * value / max(values.values())))
        colour = _OURS if show(table.rows[i][0]).startswith("flarestep") else _THEIRS
        yield f'<rect x="{left}" y="{top}" width="{length}" height="17" rx="2" fill="{colour}"/>'
        yield _text(left + length + 5, top + 13, show(value), 'font-size="12"')


def _text(x: int, y: int, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
