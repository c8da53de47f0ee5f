"""HTML in which all is text unless it was made here."""

import html
import re
from collections.abc import Iterable, Sequence

_MOST_UNBROKEN_CHARACTERS = 20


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
    """The first `texts` columns are aligned to the left, and the others to the right.

    A column that is empty in every row is left out.
    """
    rows = list(rows)
    shown = [index for index in range(len(head)) if any(row[index] != "" for row in rows)]

    def line(name: str, cells: Sequence[object]) -> Markup:
        return tag("tr", *(_cell(name, cells[index], index < texts) for index in shown))

    lines = [line("th", head), *(line("td", row) for row in rows)]
    return tag("div", tag("table", *lines), class_="scroll")


def _cell(name: str, content: object, is_text: bool) -> Markup:
    """Only long content may break inside a word, or short words would be squeezed for it."""
    text = re.sub("<.*?>", "", content) if isinstance(content, Markup) else str(content)
    classes = ["text" if is_text else "number"]
    if len(text) > _MOST_UNBROKEN_CHARACTERS:
        classes.append("long")
    return tag(name, content, class_=" ".join(classes))
