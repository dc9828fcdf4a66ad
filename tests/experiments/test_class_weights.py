import json
import sys

import pytest


@pytest.fixture
def script(experiment):
    return experiment("class_weights")


def test_a_rare_word_matches_within_its_sentence_and_no_more_often_than_it_is_wanted(script):
    translations, references = ["a a a the", "b c"], ["a b the", "c c"]
    assert script.rare_word_scores(translations, references, {"a", "b", "c"}) == (50, 40)


def test_the_table_gives_the_mean_and_spread(script):
    runs = [dict.fromkeys(script.MEASURES, value) for value in (1, 2, 3)]
    assert script.markdown_table({"none": runs}).splitlines()[2] == "| none |" + " 2.0 ± 1.0 |" * 4


@pytest.mark.slow
def test_the_experiment_runs_keeps_finished_steps_and_refuses_other_settings(
    script, commands, text, tmp_path, monkeypatch
):
    output = tmp_path / "xentw-experiment"

    def main(updates):
        flags = f"--source src --target tgt --schemes inverse --seeds 1 --jobs 1 --base-updates 3 --updates {updates}"
        monkeypatch.setattr(sys, "argv", ["script", str(text), *flags.split(), "--output", str(output)])
        script.main()

    main(2)
    results = json.loads((output / "results.json").read_text())
    assert list(results) == ["base model", "none", "inverse"]
    assert "loading pretrained model" in (output / "inverse-1/train.log").read_text()
    assert (output / "results.png").read_bytes().startswith(b"\x89PNG")

    (output / "inverse-1/generate.done").unlink()
    commands.clear()
    main(2)
    assert [name for name, *_ in commands] == ["fairseq-generate"]
    assert json.loads((output / "results.json").read_text()) == results
    with pytest.raises(ValueError, match="other settings"):
        main(5)


def test_the_chart_has_a_dot_for_each_seed_and_measure(script):
    runs = [dict.fromkeys(script.MEASURES, value) for value in (1, 2, 3)]
    figure = script.plot({"base model": runs[:1], "none": runs})
    dots = [[list(line.get_xdata()) for line in axes.lines if line.get_marker() == "o"] for axes in figure.axes]
    assert dots == [[[1], [1, 2, 3]]] * len(script.MEASURES)
