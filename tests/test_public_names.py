"""What users' programs, commands and checkpoints rely on. Lines may be added to the list, never changed or removed."""

import dataclasses
import inspect
from pathlib import Path

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.tasks import TASK_DATACLASS_REGISTRY, TASK_REGISTRY

import xentw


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
                yield f"{kind} {name} is {cls.__name__}"
                stock = next(base for base in configs[name].__mro__ if base.__module__.startswith("fairseq."))
                for field in dataclasses.fields(configs[name]):
                    if field.name not in stock.__dataclass_fields__:
                        yield f"{kind} {name} has {field.name}={field.default!r}"


def test_public_names():
    pinned = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()
    assert sorted([*python_names(), *fairseq_names()]) == sorted(pinned)
