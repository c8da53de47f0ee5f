"""Pictures as image files for the page."""

import io
from collections.abc import Sequence

import numpy as np

from rlrec.base.optional import require

_FEW_COLOURS = 256


def require_packages(purpose: str) -> None:
    """Raises unless the packages of the `view` extra are installed."""
    require("aiohttp", purpose, "aiohttp", "pillow")
    require("PIL", purpose, "pillow")


def encoded(pictures: Sequence[np.ndarray]) -> bytes:
    """Returns RGB pictures of one size, one below the other, as a PNG or JPEG file.

    Drawings of few colours get PNG, which keeps their edges and is the smaller for them.
    """
    image, file = (
        require("PIL.Image", "The page", "pillow").fromarray(np.vstack(pictures)),
        io.BytesIO(),
    )
    if image.getcolors(_FEW_COLOURS):
        image.save(file, "png", compress_level=1)
    else:
        image.save(file, "jpeg", quality=90, subsampling=0)
    return file.getvalue()
