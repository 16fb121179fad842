"""Results go to standard output, and everything else to standard error. No text is read as markup or as an escape."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from flarestep.client.views._wording import count_of as count_of
from flarestep.core.replay._logging import LOGGER
from flarestep.core.values._durations import to_epoch_millis, to_iso

if TYPE_CHECKING:
    from rich.progress import Progress

Part: TypeAlias = str | tuple[str, str]
"""Text, or text and its style."""

# Control characters, lone surrogates, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The escapes are JSON's, so JSON text stays valid."""
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def cut(text: str, width: int | None) -> str:
    return text if width is None or len(text) <= width else f"{text[: width - 1]}…"


def indented(text: str, spaces: int) -> str:
    """Indented, a line of an error cannot pass for one of the command's own."""
    return "\n".join(" " * spaces + line for line in text.rstrip().split("\n"))


def _write_time(moment: datetime) -> str:
    return to_iso(to_epoch_millis(moment))


def _split(part: Part) -> tuple[str, str]:
    text, style = (part, "") if isinstance(part, str) else part
    return printable(text), style


def _print(console: Console, parts: Sequence[Part]) -> None:
    line = Text.assemble(*map(_split, parts))
    line.rstrip()
    console.print(line, soft_wrap=True)  # a line broken by hand could not be copied


class Terminal:
    """With `as_json`, only records are printed. Without it, only lines and tables."""

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self.out, self.err = Console(), Console(stderr=True)

    def record(self, data: dict[str, Any], *, aside: bool = False) -> None:
        if self.as_json:
            print(json.dumps(data, default=_write_time), file=sys.stderr if aside else sys.stdout, flush=True)

    def line(self, *parts: Part) -> None:
        if not self.as_json:
            _print(self.out, parts)

    def note(self, *parts: Part) -> None:
        if not self.as_json:
            _print(self.err, parts)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[Part]]) -> None:
        """An id is never cut or folded. Only a last column with no heading gives way to a narrow terminal."""
        cells = [[_split(cell) for cell in row] for row in [[(heading, "bold") for heading in headings], *rows]]
        cells = [[(text.replace("\n", " "), style) for text, style in row] for row in cells]
        widths = [max(cell_len(text) for text, _ in column) for column in zip(*cells, strict=True)]
        if self.out.is_terminal and not headings[-1]:
            room = self.out.width - sum(width + 2 for width in widths[:-1])
            cells = [[*row, (cut(text, room) if room > 3 else "", style)] for *row, (text, style) in cells]
        for row in cells:
            padded = zip(row, widths, strict=True)
            self.line(*((text + " " * (width - cell_len(text) + 2), style) for (text, style), width in padded))

    def progress(self) -> "Progress":
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        is_hidden = self.as_json or not self.err.is_terminal
        return Progress(*columns, console=self.err, transient=True, disable=is_hidden, redirect_stderr=False)

    @contextmanager
    def showing_logs(self, level: str) -> Iterator[None]:
        """Write the library's log lines and `ctx.logger`'s, unless the app has set logging up by itself.

        "info" is only a default, and gives way to the app's own level. "debug" and "warning" stand for -v and -q.
        """
        handler, earlier, root = _LogHandler(self), LOGGER.level, logging.getLogger()
        has_own_level = bool(earlier or root.handlers or root.level != logging.WARNING)
        if not root.handlers and not LOGGER.handlers:
            LOGGER.addHandler(handler)
        if level == "warning":
            LOGGER.setLevel(max(logging.WARNING, LOGGER.getEffectiveLevel()))
        elif level == "debug" or not has_own_level:
            LOGGER.setLevel(level.upper())
        try:
            yield
        finally:
            LOGGER.removeHandler(handler)
            LOGGER.setLevel(earlier)


class _LogHandler(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = self.format(record)
            time, level = to_iso(int(record.created * 1000)), record.levelname.lower()
            run = {key: getattr(record, key) for key in ("workflow", "run_id") if hasattr(record, key)}
            self._terminal.record({"time": time, "level": level, **run, "message": message}, aside=True)
            self._terminal.note(
                (f"{time} ", "dim"),
                (f"{level} ", "yellow" if record.levelno >= logging.WARNING else "dim"),
                (f"{' '.join(run.values())}: " if run else "", "cyan"),
                message.replace("\n", "\n    "),
            )
        except Exception:  # a log line must not fail the step that wrote it
            self.handleError(record)
