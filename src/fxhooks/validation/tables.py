"""Tables for a terminal and for a notebook."""

import html
from collections.abc import Collection, Sequence


def path_label(path: str) -> str:
    """A module's path as a table shows it."""
    return path or "(root)"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = ()
) -> str:
    """Columns padded to one width; those whose header is in ``right`` are aligned right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    widths[-1] = min(widths[-1], 40)  # the last column may run on; its rule need not

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.rjust(width) if name in right else cell.ljust(width)
            for name, cell, width in zip(header, cells, widths, strict=True)
        )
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
