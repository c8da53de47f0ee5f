"""HTML in which all is text unless it was made here."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """Already HTML."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """An attribute's name may end in `_`, as `class_` must."""
    opening = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"'
        for key, value in attributes.items()
    )
    if name in ("img", "meta"):
        return Markup(f"<{opening}>")
    inside = "".join(
        each if isinstance(each, Markup) else html.escape(str(each)) for each in children
    )
    return Markup(f"<{opening}>{inside}</{name}>")


def table(head: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> Markup:
    """The first `texts` columns are aligned to the left, and the others to the right."""

    def line(name: str, cells: Sequence[object]) -> Markup:
        classes = ("text" if index < texts else "number" for index in range(len(cells)))
        return tag("tr", *(tag(name, cell, class_=kind) for cell, kind in zip(cells, classes)))

    lines = [line("th", head)] if head else []
    return tag("div", tag("table", *lines, *(line("td", row) for row in rows)), class_="scroll")
