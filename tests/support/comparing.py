"""Assertions that two training runs did the same thing."""

import argparse
import re

import pytest
import torch

_ABOUT_THE_PROCESS = ("wps", "ups", "wall", "gb_free", "gb_total", "update")
# Never used in training: a placeholder that fairseq does not initialise, and copies that it fills in only when loading.
_DEAD_WEIGHTS = re.compile(r"(_float_tensor|layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias))$")


def load_checkpoint(save_dir, name="checkpoint_last.pt"):
    torch.serialization.add_safe_globals([argparse.Namespace])
    return torch.load(save_dir / name, weights_only=True)


def logged(result, tag="train_inner"):
    """One logger's records, less timings and memory."""
    records = result.records(tag)
    return [{key: value for key, value in row.items() if not key.endswith(_ABOUT_THE_PROCESS)} for row in records]


def assert_same_logs(actual, expected):
    """Equal, up to a rounding of the last digit that fairseq prints."""
    assert len(actual) == len(expected) > 0
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert actual_row.keys() == expected_row.keys()
        for key, value in expected_row.items():
            last_digit = 0.01 if key.endswith("ppl") else 0.001
            assert actual_row[key] == pytest.approx(value, abs=1.1 * last_digit, nan_ok=True), (key, expected_row)


def assert_same_parameters(save_dir, expected_dir, atol=0.0):
    models = (load_checkpoint(folder)["model"] for folder in (save_dir, expected_dir))
    actual, expected = ({name: model[name] for name in model if not _DEAD_WEIGHTS.search(name)} for model in models)
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)
