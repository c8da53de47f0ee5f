"""Every public function, constructor and method documents its arguments for an editor."""

import dataclasses
import inspect
import re

import pytest

import rlrec


def public_callables():
    """Yields each one's name, its function, and the docstrings that may describe its arguments."""
    for name in rlrec.__all__:
        value = getattr(rlrec, name)
        if inspect.isfunction(value):
            yield name, value, [value.__doc__]
        elif inspect.isclass(value):
            yield from constructor_and_methods(value)


def constructor_and_methods(owner):
    for name, member in inspect.getmembers(owner, inspect.isroutine):
        if name in ("__init__", "__new__") and is_ours(member, owner):
            yield f"{owner.__name__}.{name}", member, [member.__doc__, owner.__doc__]
        elif not name.startswith("_") and is_ours(member, owner):
            yield f"{owner.__name__}.{name}", member, [member.__doc__]


def is_ours(member, owner):
    """Tells whether rlrec wrote a method, or declared the fields that a constructor takes."""
    has_fields = dataclasses.is_dataclass(owner) or hasattr(owner, "_fields")
    if has_fields and member.__name__ in ("__init__", "__new__"):
        return inspect.isfunction(member)
    return (getattr(member, "__module__", None) or "").startswith("rlrec.")


def documented_arguments(docstring):
    """Returns the names that have a description in a docstring's Google-style `Args:` section."""
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", inspect.cleandoc(docstring), re.MULTILINE)
    return re.findall(r"^ {4}\*{0,2}(\w+): \S", section[1], re.MULTILINE) if section else []


# Only rlrec calls these constructors, and the two methods have the arguments of Gymnasium's.
EXEMPT = {
    "Dataset.__init__", "Viewer.__init__", "Episode.__init__", "Step.__new__", "Recorder.__new__",
    "Recorder.reset", "Recorder.step",
}  # fmt: skip
CALLABLES = {name: rest for name, *rest in public_callables() if name not in EXEMPT}


def test_functions_constructors_and_methods_are_all_found():
    assert {"collect", "Recorder.__init__", "Dataset.transitions"} <= CALLABLES.keys()


@pytest.mark.parametrize("name", CALLABLES)
def test_the_docstring_describes_exactly_the_arguments(name):
    function, docstrings = CALLABLES[name]
    docstrings = list(filter(None, docstrings))
    arguments = inspect.signature(function).parameters.keys() - {"self", "cls", "_cls"}
    assert docstrings
    assert {each for text in docstrings for each in documented_arguments(text)} == arguments


@pytest.mark.parametrize("name", [name for name in CALLABLES if "." not in name])
def test_a_function_says_what_it_returns(name):
    assert re.search(r"^\s*Returns\b", getattr(rlrec, name).__doc__ or "", re.MULTILINE)
