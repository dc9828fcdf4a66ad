import json
import sys

import pytest


@pytest.fixture
def script(experiment):
    return experiment("classification")


def test_the_epoch_is_chosen_on_the_validation_split(script, tmp_path):
    lines = [
        f"2020-01-01 00:00:00 | INFO | {split} | "
        + json.dumps({f"{split}_{key}": str(score) for key in ("num_updates", *script.MEASURES)})
        for split, score in (("valid", 3), ("test", 1), ("valid", 2), ("test", 9))
    ]
    (tmp_path / "log").write_text("\n".join(lines) + "\n")
    scores = script.best_epoch(tmp_path / "log")
    assert script.markdown_table({"none": [scores]}).splitlines()[2] == "| none | 3.0 | 1.0 | 1.0 | 1.0 |"


def test_a_line_without_a_label_is_refused(script, tmp_path):
    (tmp_path / "train.tsv").write_text("So good!\tjoy\nSo bad\n")
    with pytest.raises(ValueError, match="line 2: expected a text, a tab and a label"):
        script.read_examples(tmp_path / "train.tsv")


@pytest.mark.slow
def test_the_experiment_learns_keeps_finished_runs_and_refuses_other_settings(script, commands, tmp_path, monkeypatch):
    for name in script.SPLITS.values():
        (tmp_path / name).write_text(("So good!\tjoy\n" * 3 + "So bad!\tanger\n") * 200)

    def main(*flags):
        monkeypatch.setattr(sys, "argv", ["script", ".", "--seeds", "1", "--losses", "inverse", *flags])
        script.main()

    monkeypatch.chdir(tmp_path)
    main("--epochs", "4")
    assert "--class-weight-scheme" in commands[-1]
    main("--epochs", "4")
    assert len(commands) == 3
    (scores,) = json.loads((tmp_path / "xentw-classification/results.json").read_text())["inverse"]
    assert scores["test"] == dict.fromkeys(script.MEASURES, 100)
    with pytest.raises(ValueError, match="other settings"):
        main("--epochs", "5")
