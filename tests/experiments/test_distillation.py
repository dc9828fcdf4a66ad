import json
import sys

import pytest


def test_a_gain_is_over_the_plain_run_of_the_same_seed(experiment):
    def runs(*scores):
        return [{"bleu": bleu, "nll_loss": 3, "epochs": 10, "seconds": 25} for bleu in scores]

    table = experiment("distillation").markdown_table({"plain": runs(10, 20, 30), "R-Drop": runs(11, 22, 33)})
    assert (
        table.splitlines()[-1] == "| R-Drop | 22.0 ± 11.0 | +2.0 ± 1.0 | 3.000 ± 0.000 | 10 ± 0 | 25 ± 0 | 2.5 ± 0.0 |"
    )


@pytest.mark.slow
def test_each_kind_of_run_is_trained_once(experiment, commands, text, tmp_path, monkeypatch):
    flags = "--source src --target tgt --seeds 1 --jobs 1 --least-count 1 --width 8 --teacher-width 16 --top-k 4"
    flags += " --teacher-layers 1 --max-epoch 2 --warmup-updates 1 --beam 1"
    monkeypatch.setattr(sys, "argv", ["script", str(text), *flags.split(), "--output", str(tmp_path)])
    experiment("distillation").main()
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["teacher", "plain", "live teacher", "saved teacher", "R-Drop"]
    teachers = [command[command.index("--teacher") + 1] for command in commands if "--teacher" in command]
    checkpoint = str(tmp_path / "teacher/checkpoint_best.pt")
    assert teachers == [checkpoint, checkpoint, str(tmp_path / "saved-teacher")]
    assert "plain: 1 of 1 runs reached --max-epoch" in (tmp_path / "results.md").read_text(encoding="utf-8")

    commands.clear()
    experiment("distillation").main()
    assert not commands
