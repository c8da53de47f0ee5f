"""Reading YAML that Python objects were dumped to, without running what it names."""

from collections import OrderedDict
from typing import cast

import yaml


class PythonName(str):
    """The name of the Python class or function that a value is, or was made by."""


class _Loader(yaml.SafeLoader):
    """Reads a value that has one of Python's tags as plain data. Nothing is imported or called."""

    def construct_tagged(self, tag: str, node: yaml.Node) -> object:
        name = tag.rpartition(":")[2]
        if isinstance(node, yaml.ScalarNode):
            return node.value or PythonName(name)  # python/name:module.Class has no value
        if isinstance(node, yaml.MappingNode):
            is_object = "python/object" in tag
            return PythonName(name) if is_object else self.construct_mapping(node, deep=True)
        items = self.construct_sequence(cast(yaml.SequenceNode, node), deep=True)
        if name == "collections.OrderedDict":  # the Zoo dumps its settings as a call of it
            return OrderedDict(*items)
        return tuple(items) if name == "python/tuple" else PythonName(name)


_Loader.add_multi_constructor("", _Loader.construct_tagged)


def load_yaml(content: bytes) -> object:
    try:
        return yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error
