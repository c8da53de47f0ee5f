"""The named sets of episodes that a dataset has, such as `train` and `valid`. They may overlap."""

from collections import defaultdict

import numpy as np

from rlrec.base.keys import unescape
from rlrec.datasets.contents import Contents
from rlrec.datasets.old_versions import ROBOMIMIC_MASKS, has_robomimic_masks
from rlrec.values.columns import SPLITS, paths_under


def split_paths(contents: Contents) -> dict[str, list[str]]:
    """Returns the columns of each split by its name. One that joins old and new imports has two."""
    schema, paths = contents.view.schema, defaultdict(list)
    is_old = any(map(has_robomimic_masks, contents.manifest.sources))
    for root in (SPLITS, ROBOMIMIC_MASKS) if is_old else (SPLITS,):
        for path in paths_under(schema, root):
            if path != root and (schema[path].dtype, schema[path].shape) == ("bool", ()):
                parts = path.removeprefix(f"{root}/").split("/")
                paths["/".join(str(unescape(part)) for part in parts)].append(path)
    return dict(paths)


def splits_of(contents: Contents, episodes: range | None = None) -> dict[str, np.ndarray]:
    """Returns a flag for each episode by each split's name. An absent row counts as false."""
    view = contents.view
    span = (0, len(view)) if episodes is None else (episodes.start, episodes.stop)
    return {
        name: np.any([each.values for each in view.read_episodes(*span, paths).values()], axis=0)
        for name, paths in split_paths(contents).items()
    }
