import collections
import dataclasses
import types
from collections.abc import MutableMapping

import pytest
import torch
from fairseq import utils as fairseq_utils
from hypothesis import given, settings
from hypothesis import strategies as st

from xentw.utils import apply_to_sample, move_to_device, strip_pad

Pair = collections.namedtuple("Pair", "first second")

LEAVES = st.integers(0, 9).map(torch.tensor) | st.integers() | st.text(max_size=3) | st.none()
SAMPLES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=2), inner, max_size=3),
        st.dictionaries(st.text(max_size=2), inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tokens: torch.Tensor
    doubled: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", 2 * self.tokens)


class Wrapper(MutableMapping):
    def __init__(self, name, items):
        self.name, self.inner = name, dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def describe(tensor):
    return f"tensor {int(tensor)}"


@settings(derandomize=True, deadline=None, database=None)
@given(SAMPLES)
def test_matches_fairseq_and_leaves_the_sample_alone(value):
    sample = {"value": value}
    before = repr(sample)
    assert repr(apply_to_sample(describe, sample)) == repr(fairseq_utils.apply_to_sample(describe, sample))
    assert repr(sample) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda value: Pair(value, "text"),
        lambda value: {value},
        lambda value: frozenset([value]),
        lambda value: collections.defaultdict(list, key=value),
        lambda value: collections.Counter(key=value),
        lambda value: collections.UserDict(key=value),
        lambda value: types.MappingProxyType({"key": value}),
        lambda value: Wrapper("batch", {"key": value}),
    ],
)
def test_a_container_keeps_its_type(make):
    sample = make(torch.tensor(3))
    result = apply_to_sample(describe, sample)
    assert type(result) is type(sample)
    assert result == make("tensor 3")
    assert apply_to_sample(lambda _: "still a tensor", sample) == make("still a tensor")


@pytest.mark.parametrize("empty", [[], (), {}, set(), collections.OrderedDict(), "", torch.Size()])
def test_an_empty_container_keeps_its_type(empty):
    result = apply_to_sample(describe, empty)
    assert (type(result), result) == (type(empty), empty)


def test_an_empty_tensor_is_still_a_tensor():
    assert apply_to_sample(torch.Tensor.long, torch.zeros(0)).dtype == torch.int64


def test_attributes_are_kept():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert apply_to_sample(torch.Tensor.double, state)._metadata == state._metadata
    assert apply_to_sample(describe, collections.defaultdict(list))["new"] == []
    assert apply_to_sample(describe, Wrapper("batch", {})).name == "batch"


def test_a_dataclass_is_copied_without_being_built_again():
    sample = Frozen(torch.tensor(3))
    result = apply_to_sample(lambda tensor: tensor + 1, sample)
    assert (type(result), result.tokens, result.doubled, sample.tokens) == (Frozen, 4, 7, 3)
    assert apply_to_sample(describe, Frozen) is Frozen


def test_move_to_device_keeps_dtypes():
    moved = move_to_device({"input": [torch.ones(2, dtype=torch.float16)], "ntokens": 2}, "meta", non_blocking=True)
    assert (moved["input"][0].device.type, moved["input"][0].dtype, moved["ntokens"]) == ("meta", torch.float16, 2)


@pytest.mark.parametrize("shape", [(0,), (9,), (4, 5)])
def test_strip_pad_matches_fairseq(shape):
    tokens = torch.randint(4, shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(strip_pad(tokens, 1), fairseq_utils.strip_pad(tokens, 1))
