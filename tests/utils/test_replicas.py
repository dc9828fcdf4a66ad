import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import call_on_ranks
from xentw.utils import reduce_logging_outputs


def test_micro_batches_are_summed_by_name():
    logs = [
        {"loss": torch.tensor(1.5, requires_grad=True), "bands": torch.tensor([1, 2]), "hit": True},
        {"bands": np.array([10, 20]), "loss": 0.1, "hit": np.True_, "late": np.float32(0.5)},
    ]
    sums = reduce_logging_outputs(iter(logs))
    bands = sums.pop("bands")
    assert (bands.tolist(), bands.dtype) == ([11, 22], torch.int64)
    assert sums == {"loss": 1.6, "hit": 2, "late": 0.5}
    assert type(sums["hit"]) is int
    assert logs[0]["bands"].tolist() == [1, 2]
    assert reduce_logging_outputs([]) == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32])
def test_sums_do_not_saturate_in_the_values_own_type(dtype):
    values = [1] + [2**15] * 2**9
    assert reduce_logging_outputs({"n": torch.tensor(value, dtype=dtype)} for value in values) == {"n": 2**24 + 1}


def test_bad_values_are_named():
    with pytest.raises(TypeError, match="'text' is a str"):
        reduce_logging_outputs({"text": "3"})
    with pytest.raises(ValueError, match=r"'bands' has the shapes \(3,\) and \(\)"):
        reduce_logging_outputs([{"bands": torch.ones(3)}, {"bands": 1}])


def _scenarios(rank):
    first = rank == 0
    logs = {
        "uneven": [{"loss": 4.0, "ntokens": 1}, {"loss": 2.0, "ntokens": 2}] if first else {"ntokens": 5, "loss": 2},
        "large": {"count": torch.tensor([2**24 + rank, 2**50 + rank])},
        "long": {"counts": torch.arange(6000).view(2, -1) * (rank + 1), "z": 1},
        "not finite": {"a": math.inf if first else 1.0, "b": 1.0 if first else math.nan, "c": 1.0},
        "other name": {"loss" if first else "nll": 1.0},
        "more names": dict.fromkeys("a" if first else "abc", 1),
        "other shape": {"counts": torch.ones(3 if first else 5000)},
        "nothing": [] if first else {"loss": 1.0},
        "bad value": {"loss": None if first else 1.0},
        "after errors": {"n": 1},
    }
    outcomes = {}
    for name, log in logs.items():
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as counted:
            try:
                sums = reduce_logging_outputs(log)
                outcomes[name] = {key: v.tolist() if torch.is_tensor(v) else v for key, v in sums.items()}
            except (TypeError, ValueError) as error:
                outcomes[name] = error
        outcomes[name, "collectives"] = counted.call_count
    alone = [dist.new_group([member]) for member in range(2)][rank]
    outcomes["subgroup"] = reduce_logging_outputs({"n": rank + 1}, alone)
    return outcomes


@pytest.fixture(scope="module")
def ranks():
    return call_on_ranks(_scenarios)


def test_ranks_are_summed_not_averaged_in_one_collective(ranks):
    for outcomes in ranks:
        sums = outcomes["uneven"]
        assert sums["loss"] / sums["ntokens"] / math.log(2) == pytest.approx(1.442695)
        assert (type(sums["loss"]), type(sums["ntokens"])) == (float, int)
        assert outcomes["uneven", "collectives"] == 1


def test_large_counts_and_long_vectors_are_exact(ranks):
    for outcomes in ranks:
        assert outcomes["large"] == {"count": [2**25 + 1, 2**51 + 1]}
        assert outcomes["long"] == {"counts": (torch.arange(6000).view(2, -1) * 3).tolist(), "z": 2}


def test_inf_and_nan_stay_under_their_own_names(ranks):
    for outcomes in ranks:
        assert outcomes["not finite"] == pytest.approx({"a": math.inf, "b": math.nan, "c": 2.0}, nan_ok=True)


@pytest.mark.parametrize("scenario", ["other name", "more names", "other shape", "nothing"])
def test_ranks_that_differ_all_get_an_error(ranks, scenario):
    for rank, outcomes in enumerate(ranks):
        assert isinstance(outcomes[scenario], ValueError)
        assert f"replicas [{1 - rank}] differ" in str(outcomes[scenario])


def test_one_ranks_bad_value_leaves_no_rank_waiting(ranks):
    assert [type(outcomes["bad value"]) for outcomes in ranks] == [TypeError, ValueError]
    assert [outcomes["after errors"] for outcomes in ranks] == [{"n": 2}] * 2


def test_a_group_sums_only_its_members(ranks):
    assert [outcomes["subgroup"] for outcomes in ranks] == [{"n": 1}, {"n": 2}]
