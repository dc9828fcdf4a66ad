import re
import shutil

import pytest

from tests.support.commands import run
from xentw.cli.main import main

LANGUAGES = ["--source", "src", "--target", "tgt"]


@pytest.fixture
def own_text(text, tmp_path):
    return shutil.copytree(text, tmp_path / "my text")


@pytest.mark.slow
def test_own_text_is_translated_beside_earlier_files(own_text, tmp_path):
    for language in ("src", "tgt"):
        (own_text / f"valid.{language}").rename(own_text / f"dev.{language}")
    earlier = tmp_path / "xentw-demo/run-1/train.log"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("mine")
    output = run("xentw", "demo", "--data", "my text", *LANGUAGES, "--updates", 4, cwd=tmp_path).output
    assert re.findall(r"^\$ (\S+)", output, re.M) == ["fairseq-preprocess", "fairseq-train", "fairseq-generate"]
    assert "--validpref 'my text/dev'" in output
    assert "update 4/4" in output
    assert re.search(r"validation nll_loss [\d.]+ bits a token \(rare [\d.]+, middle [\d.]+, frequent [\d.]+\)", output)
    assert f"reference    {(own_text / 'test.tgt').read_text().splitlines()[0]}\n" in output
    assert re.search(r"BLEU [\d.]+ on the 20 test sentences of my text", output)
    assert earlier.read_text() == "mine"
    for step in ("preprocess", "train", "generate"):
        assert not re.search(
            r"WARNING \| xentw|xentw/.*Warning", (tmp_path / f"xentw-demo/run-2/{step}.log").read_text()
        )
    assert (tmp_path / "xentw-demo/run-2/checkpoints/checkpoint_best.pt").exists()


@pytest.mark.slow
def test_the_synthetic_corpus_is_learnt(tmp_path):
    output = run("xentw", "demo", cwd=tmp_path).output
    assert float(re.search(r"BLEU ([\d.]+) on the 300 test sentences of a synthetic corpus", output)[1]) > 80


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("valid.src", None, "has no valid.src or dev.src"),
        ("test.tgt", None, "test.tgt"),
        ("train.tgt", b"one line\n", "train.src has 64 lines, but"),
        ("valid.src", b"", "valid.src is empty"),
        ("test.src", b"caf\xe9\n", "test.src is not UTF-8"),
    ],
)
def test_bad_text_stops_before_anything_is_written(own_text, tmp_path, capsys, name, content, message):
    (own_text / name).unlink()
    if content is not None:
        (own_text / name).write_bytes(content)
    assert main(["demo", "--data", str(own_text), *LANGUAGES, "--output", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", [["--data", "text"], LANGUAGES, ["--updates", "0"]])
def test_incomplete_options_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *arguments])
