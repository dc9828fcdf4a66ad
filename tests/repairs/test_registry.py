import re
import warnings
from pathlib import Path

from tests.support.ranks import call_in_fork
from xentw import repairs


def test_the_manual_lists_every_repair():
    page = (Path(__file__).parents[2] / "docs/repairs.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == sorted(repairs.REPAIRS)


def _apply_to_a_fairseq_that_differs():
    from fairseq.distributed import utils

    del utils._TensorPlaceholder
    repairs._states.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        repairs.apply()
    return dict(repairs._states), [str(warning.message) for warning in caught]


def test_a_repair_that_fails_warns_and_spares_the_others():
    states, messages = call_in_fork(_apply_to_a_fairseq_that_differs)
    assert [name for name, state in states.items() if state.startswith("failed")] == ["resume_broadcast"]
    assert any("'resume_broadcast'" in message and "_TensorPlaceholder" in message for message in messages)
    assert states["dummy_batch"] == "active"
