"""The examples in the docstrings of the checkpoints' modules and of the metrics."""

import doctest
import importlib
import pkgutil

from xentw import checkpoints, metrics


def test_the_examples_hold():
    names = [found.name for found in pkgutil.iter_modules(checkpoints.__path__, "xentw.checkpoints.")]
    results = [doctest.testmod(module) for module in (metrics, *map(importlib.import_module, names))]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0
