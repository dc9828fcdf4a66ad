"""Numba's private names work today, and losing one costs the cache and not the run."""

import sys

import numba
import pytest
from numba.core.compiler import CompileResult
from numba.core.cpu import CPUTargetOptions

from xentw._compat import numba_internals


class Store(dict):
    read = dict.get
    write = dict.__setitem__


def twice(x):
    return 2 * x


def is_loaded_from(store):
    kernel = numba.njit(**numba_internals.without_reference_counting())(twice)
    numba_internals.keep_code_in(store, kernel)
    assert kernel(21) == 42
    return bool(kernel.stats.cache_hits)


def test_this_numba_has_the_names():
    store = Store()
    assert numba_internals.without_reference_counting() == {"_nrt": False}
    assert numba_internals.cache_obstacle() is None
    assert [is_loaded_from(store), is_loaded_from(store)] == [False, True]


RENAMES = {
    "a module": lambda patch: patch.setitem(sys.modules, "numba.core.caching", None),
    "rebuilding": lambda patch: patch.delattr(CompileResult, "_rebuild"),
    "reducing": lambda patch: patch.delattr(CompileResult, "_reduce"),
    "other arguments": lambda patch: patch.setattr(CompileResult, "_rebuild", lambda: None),
    "the processor's name": lambda patch: patch.delattr("numba.core.codegen.CPUCodegen.magic_tuple"),
}


@pytest.mark.parametrize("rename", RENAMES)
def test_a_rename_costs_only_the_cache(monkeypatch, rename):
    store = Store()
    is_loaded_from(store)
    RENAMES[rename](monkeypatch)
    assert not is_loaded_from(store)


def test_an_option_that_numba_has_lost_is_not_passed(monkeypatch):
    owner = next(kind for kind in CPUTargetOptions.__mro__ if "_nrt" in vars(kind))
    monkeypatch.delattr(owner, "_nrt")
    assert numba_internals.without_reference_counting() == {}
