"""Plain-text tables, and the way that numbers read in them."""

from collections.abc import Iterable, Sequence

_COUNT_UNITS = ("K", "M", "B", "T")


def format_count(count: int) -> str:
    """A count to three digits, as model cards give it: ``950``, ``1.50K``, ``46.7B``."""
    if abs(count) < 1000:
        return str(count)
    rounded = float(f"{count:.3g}")  # first, so that 999,999 reads 1.00M and not 1000K
    power = min((len(f"{abs(rounded):.0f}") - 1) // 3, len(_COUNT_UNITS))
    scaled = rounded / 1000**power
    decimals = max(0, 3 - len(f"{abs(int(scaled))}"))
    return f"{scaled:.{decimals}f}{_COUNT_UNITS[power - 1]}"


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str] | None], *, title: str = "", align: str = "<"
) -> str:
    """Lines up cells in columns, in ASCII so that any console and log file takes it.

    Args:
        header: The columns' names.
        rows: One cell per column. A short row is filled with blanks, and ``None`` draws a rule.
        title: A line above the table.
        align: ``<`` or ``>`` for each of the first columns. The others align to the right.
    """
    body = [None if row is None else _cells(row, len(header)) for row in (header, None, *rows)]
    widths = [max(len(row[column]) for row in body if row) for column in range(len(header))]
    sides = align.ljust(len(header), ">")
    lines = [plain_text(title)] if title else []
    for row in body:
        cells = row or ["-" * width for width in widths]
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(cells, sides, widths, strict=True))
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def plain_text(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot steer the terminal or break a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _cells(row: Sequence[str], columns: int) -> list[str]:
    return [plain_text(cell) for cell in row] + [""] * (columns - len(row))
