"""Reading YAML that Python objects were dumped to, without running what it names."""

from collections import OrderedDict
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    """Reads a value that has one of Python's tags as plain data. Nothing is imported or called."""

    def construct_tagged(self, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value or tag.rpartition(":")[2]  # python/name:module.Class has no value
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        items = self.construct_sequence(node, deep=True)
        # The Zoo dumps its settings as a call of OrderedDict on a list of pairs.
        return OrderedDict(*items) if tag.endswith("collections.OrderedDict") else items


_Loader.add_multi_constructor("", _Loader.construct_tagged)


def load_yaml(content: bytes) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error
