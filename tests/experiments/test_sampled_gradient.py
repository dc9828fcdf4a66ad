import json
import sys

import pytest


def test_the_speed_up_is_over_the_exact_runs(experiment):
    def runs(*times):
        return [{"nll_loss": 3, "nll_rare": 9, "bleu": 30, "seconds": seconds} for seconds in times]

    table = experiment("sampled_gradient").markdown_table({"exact": runs(110, 130), "K = 64": runs(80)})
    assert table.splitlines()[-1] == "| K = 64 | 3.000 | 9.00 | 30.0 | 80 | 1.50 |"


@pytest.mark.slow
def test_an_interrupted_run_alone_is_trained_again(experiment, commands, text, tmp_path, monkeypatch):
    def main(updates):
        flags = f"--source src --target tgt --seeds 1 --jobs 1 --samples 2 --width 8 --beam 1 --updates {updates}"
        monkeypatch.setattr(sys, "argv", ["script", str(text), *flags.split(), "--output", str(tmp_path)])
        experiment("sampled_gradient").main()
        results = json.loads((tmp_path / "results.json").read_text())
        return {gradient: run["nll_loss"] for gradient, (run,) in results.items()}

    losses = main(3)
    assert losses["exact"] != losses["K = 2"]

    (tmp_path / "2-seed1/trained.json").unlink()
    commands.clear()
    assert main(3) == losses
    assert [name for name, *_ in commands] == ["fairseq-train", "fairseq-generate"]
    with pytest.raises(ValueError, match="other settings"):
        main(4)
