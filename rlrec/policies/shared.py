"""The models that the sources of one run have in common, so that each is in memory once."""

import json
from collections import Counter
from collections.abc import Hashable
from typing import Any, TypeVar, cast

from rlrec.values.spaces import space_to_json
from rlrec.values.types import Space

Model = TypeVar("Model")


class SharedModels:
    """One source's access to the models of its run. A source is an environment with a policy."""

    def __init__(self, other_source: "SharedModels | None" = None) -> None:
        self._models: dict[Hashable, Any] = other_source._models if other_source else {}
        self._uses = Counter[Hashable]()

    def shared(self, key: Hashable, model: Model) -> Model:
        """Returns the model that another source gave under this key, or else keeps this one.

        A source that names a model twice, as its policy and as its expert, gets two. They act in
        the same steps, and would mix up what a model remembers.
        """
        return cast(Model, self._models.setdefault((key, self.count_use(key)), model))

    def count_use(self, key: Hashable) -> int:
        """Notes that this source uses something once more, and returns how often it now has."""
        self._uses[key] += 1
        return self._uses[key]


def key_of_spaces(*spaces: Space) -> str:
    """Returns text that is equal for equal spaces."""
    return json.dumps(list(map(space_to_json, spaces)))
