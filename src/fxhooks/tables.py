"""Tables for a terminal and for a notebook."""

import html
import linecache
import os
from collections.abc import Collection, Sequence

_WIDEST = 56


def path_label(path: str) -> str:
    """A module's path as a table shows it."""
    return path or "(root)"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def first_and_more(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def describe_line(filename: str, line: int) -> str:
    """A line of source as ``file:line: text``."""
    return f"{filename}:{line}: {linecache.getline(filename, line).strip()}".removesuffix(": ")


def short_source(source: str) -> str:
    """A result of ``describe_line`` without the file's folder."""
    place, separator, text = source.partition(": ")
    return os.path.basename(place) + separator + text


def describe_shapes(shapes: Sequence[Sequence[object]], most: int = 3) -> str:
    more = f" +{len(shapes) - most}" if len(shapes) > most else ""
    return ", ".join(map(str, shapes[:most])) + more


def column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """The width of each column. A very long cell does not count: it gets a line to itself."""
    lengths = (set(map(len, column)) for column in zip(*rows, strict=True))
    return [max(length for length in column if length <= _WIDEST) for column in lengths]


def text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()
) -> str:
    """Columns padded to one width; those whose header is in ``right`` are aligned right."""
    widths = column_widths([header, *rows])
    # The last column may run on; its rule need not.
    widths[-1] = min(max(len(cells[-1]) for cells in (header, *rows)), 40)

    def line(cells: Sequence[str]) -> str:
        padded = [
            cell.rjust(width) if name in right else cell.ljust(width)
            for name, cell, width in zip(header, cells, widths, strict=True)
        ]
        if len(cells[0]) > _WIDEST:
            padded[0] += "\n" + " " * widths[0]
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, [header, ["-" * width for width in widths], *rows]))


def html_table(
    caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()
) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        markup = (
            f'<{tag} style="text-align: {"right" if name in right else "left"}; '
            f'white-space: pre-wrap">{html.escape(cell)}</{tag}>'
            for name, cell in zip(header, cells, strict=True)
        )
        return f"<tr>{''.join(markup)}</tr>"

    body = "\n".join(line("td", row) for row in rows)
    return (
        f"<table>\n<caption>{html.escape(caption)}</caption>\n"
        f"<thead>{line('th', header)}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"
    )
