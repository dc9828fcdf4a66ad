"""The folders that xentw 0.3 wrote, in format 1: the top 4 classes of `teacher.pt` at temperature 2."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.building import build
from tests.support.teachers import distillation, teach

RELEASED = Path(__file__).parents[2] / "released/v3/teacher"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture(scope="module")
def built():
    built = build(RELEASED / "data")
    for parameter in built.model.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 2)
    return built


def assert_released_losses(built, folder):
    for divergence, losses in EXPECTED["losses"].items():
        criterion = distillation(built.task, folder, distillation_temperature=2.0, distillation_divergence=divergence)
        _, _, log = criterion(built.model, built.sample)
        assert {name: float(log[name]) for name in losses} == pytest.approx(losses, rel=1e-5)
        assert criterion.checkpoint_facts["teacher"] == EXPECTED["digest"]


def test_a_finished_folder_gives_the_same_losses(built):
    assert_released_losses(built, RELEASED / "finished")


@pytest.mark.parametrize(("name", "ending"), [("keys.npy", bytes(16)), ("places.npy", bytes(16)), ("keys.npy", b"")])
def test_an_index_that_ends_in_zeros_or_is_cut_short_is_refused(built, tmp_path, name, ending):
    file = shutil.copytree(RELEASED / "finished", tmp_path / "teacher") / name
    file.write_bytes(file.read_bytes()[:-16] + ending)
    with pytest.raises(ValueError, match=f"{name} is missing, cut short or changed"):
        distillation(built.task, file.parent, distillation_temperature=2.0)


def test_an_unfinished_folder_is_carried_on(built, tmp_path):
    folder = shutil.copytree(RELEASED / "unfinished", tmp_path / "teacher")
    (first,) = folder.glob("*.entries.npy")
    written = first.stat().st_mtime_ns
    teach(RELEASED / "data", RELEASED / "teacher.pt", folder, "--distillation-temperature", 2, top_k=4)
    assert first.stat().st_mtime_ns == written
    assert_released_losses(built, folder)
