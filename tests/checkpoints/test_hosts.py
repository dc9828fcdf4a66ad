"""The optimizer's state between fairseq versions. test_released.py resumes real checkpoints across them."""

import pytest
import torch

from xentw.checkpoints.hosts import Place, rearrange

PLACES = [Place(size=2, is_copy=False), Place(size=3, is_copy=True), Place(size=1, is_copy=False)]


def test_the_one_vector_of_fp16_loses_and_regains_the_copies():
    optimizer = {"param_groups": [{"params": [0]}], "state": {0: {"step": 4, "exp_avg": torch.arange(1.0, 7)}}}
    rearrange(optimizer, PLACES, had_copies=True)
    assert optimizer["state"][0]["exp_avg"].tolist() == [1, 2, 6]
    rearrange(optimizer, PLACES, had_copies=False)
    assert optimizer["state"][0]["exp_avg"].tolist() == [1, 2, 0, 0, 0, 6]


def test_an_optimizer_of_another_layout_names_the_remedy():
    with pytest.raises(ValueError, match="add --reset-optimizer"):
        rearrange({"param_groups": [{"params": [0]}, {"params": [1, 2]}], "state": {}}, PLACES, had_copies=True)
