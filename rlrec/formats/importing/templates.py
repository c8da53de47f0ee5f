"""File names from the templates that another tool's dataset holds."""

import re
import string

from rlrec.base.errors import RlrecError

_SMALL_FORMAT = re.compile(r"(.?[<>^=])?[-+ ]?0?\d{0,2}[ds]?")


def filled_template(template: object, where: str, **fields: str | int) -> str:
    """Returns `template.format(**fields)`. `where` names the file that holds the template.

    Unlike `str.format`, it reaches no attribute of a field, and pads none past 99 characters.
    """
    try:
        if not isinstance(template, str):
            raise ValueError("it is not text")
        for _, name, form, conversion in string.Formatter().parse(template):
            if name is not None and name not in fields:
                raise ValueError(f"it has a field other than {', '.join(fields)}")
            if conversion or not _SMALL_FORMAT.fullmatch(form or ""):
                raise ValueError(f"it pads {name} to more than 99 characters, or converts it")
        return template.format(**fields)
    except ValueError as error:
        raise RlrecError(
            f"The template {template!r:.100} in {where} names no file: {error}. Correct it."
        ) from None
