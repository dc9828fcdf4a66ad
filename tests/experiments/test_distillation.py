import importlib
import random
from pathlib import Path

import pytest

REFERENCES = [" ".join(random.Random(seed).choices("abcdefghij", k=8)) for seed in range(40)]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/experiments")
    module = importlib.import_module("distillation")
    monkeypatch.setattr(module, "RESAMPLES", 200)
    return module


def spoilt(lines):
    return ["x y z x y z x y" if index in lines else line for index, line in enumerate(REFERENCES)]


@pytest.mark.parametrize("name", ["BLEU", "chrF"])
def test_the_paired_bootstrap(script, name):
    def interval(translations, baseline):
        return script.paired_bootstrap(script.METRICS[name], translations, baseline, REFERENCES)

    half = spoilt(range(20))
    assert interval(half, half) == [0, 0]  # unpaired samples would differ
    # Each sentence is all right or all wrong, so the gain is binomial: 50 +- 1.96 * 100 * sqrt(0.25 / 40).
    assert interval(REFERENCES, half) == pytest.approx([34.5, 65.5], abs=4)
    assert interval(half, REFERENCES) == pytest.approx([-65.5, -34.5], abs=4)
    low, high = interval(spoilt(range(20, 40)), half)
    assert low < -20
    assert high > 20
