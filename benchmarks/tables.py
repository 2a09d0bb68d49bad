"""Markdown tables, and their places in docs/benchmarks.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "benchmarks.md"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], f"|{'---|' * len(header)}", *lines[1:]])


def rewrite(name: str, text: str) -> None:
    """Replaces what stands between `<!-- table: name -->` and `<!-- end -->`."""
    place = re.compile(rf"(<!-- table: {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, count = place.subn(lambda match: f"{match[1]}{text}\n{match[2]}", PAGE.read_text(encoding="utf-8"))
    if count != 1:
        raise LookupError(f"{PAGE} needs one `<!-- table: {name} -->`, and has {count}.")
    PAGE.write_text(page, encoding="utf-8")
