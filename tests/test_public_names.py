"""What released programs, commands and checkpoints rely on still holds.

`public_names.txt` lists it. A new name or option needs no change there, until a release adds it. To change or remove a
line, give its upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
from pathlib import Path

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

import xentw
import xentw.plugin


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def python_names():
    for module in (xentw, xentw.utils):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{signature(value) if callable(value) else ''}"
            for method in ("forward", "evaluate"):
                if inspect.isclass(value) and hasattr(value, method):
                    yield f"{module.__name__}.{name}.{method}{signature(getattr(value, method))}"


def fairseq_names():
    registries = {
        "criterion": (CRITERION_REGISTRY, CRITERION_DATACLASS_REGISTRY),
        "task": (TASK_REGISTRY, TASK_DATACLASS_REGISTRY),
    }
    for kind, (classes, configs) in registries.items():
        for name, cls in classes.items():
            if cls.__module__.startswith("xentw."):
                yield f"{kind} {name} is {cls.__name__}"  # checkpoints store the class's name
                stock = next(base for base in configs[name].__mro__ if base.__module__.startswith("fairseq."))
                for field in dataclasses.fields(configs[name]):
                    if field.name not in stock.__dataclass_fields__:
                        yield f"{kind} {name} has {field.name}={field.default!r}"


def promises(lines):
    """A signature promises each parameter with its default, and the place of those that can be given by position."""
    found = set()
    for line in lines:
        name, _, parameters = line.removesuffix(")").partition("(")
        positional, _, keywords = parameters.partition("*, ")
        found.add(name)
        for place, parameter in enumerate(filter(None, positional.split(", "))):
            found.add(f"{name} takes {parameter} in place {place}")
            found.add(f"{name} takes {parameter.partition('=')[0]} in place {place}")  # It may gain a default.
        for parameter in filter(None, keywords.split(", ")):
            found.add(f"{name} takes {parameter}")
    return found


def test_a_new_option_keeps_the_promises_and_other_changes_break_them():
    released = promises(["f(a, b=1, *, c=2)"])
    assert released <= promises(["f(a=0, b=1, d=0, *, e=3, c=2)", "g()"])
    for changed in ("f(a, d=0, b=1, *, c=2)", "f(a, b=1, *, c=3)", "f(a, b=1)", "g(a, b=1, *, c=2)"):
        assert not released <= promises([changed])


def test_what_was_released_still_holds():
    released = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()
    assert promises(released) - promises([*python_names(), *fairseq_names()]) == set()
