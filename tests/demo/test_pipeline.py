import pytest

from xentw.demo import pipeline


def test_a_failed_step_shows_its_last_words_and_its_log(tmp_path):
    with pytest.raises(ChildProcessError, match=r"status 1:\n  no luck\n.*step\.log"):
        pipeline.run(["python", "-c", "raise SystemExit('no luck')"], tmp_path / "step.log")


def test_translations_come_back_in_the_order_of_the_test_file(tmp_path):
    (tmp_path / "generate-test.txt").write_text("S-10\tx\nH-10\t-1\tlast\nH-2\t-1\t\nH-1\t-2\tH-3 first\n")
    assert pipeline.read_translations(tmp_path) == ["H-3 first", "", "last"]


def test_an_interrupted_step_is_logged_after_the_earlier_ones(tmp_path):
    def interrupt(line):
        raise KeyboardInterrupt

    log = tmp_path / "step.log"
    pipeline.run(["python", "-c", "print(1)"], log)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(["python", "-c", "print(2)"], log, on_line=interrupt)
    assert log.read_text() == "$ python -c 'print(1)'\n1\n$ python -c 'print(2)'\n2\n"
