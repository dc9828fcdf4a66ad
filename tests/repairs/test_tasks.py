"""Tasks that fairseq alone cannot start, and a run that diverges."""

import re
import shutil

import pytest

from tests.support.commands import run
from tests.support.training import STOCK, TRANSFORMER, train

pytestmark = pytest.mark.host

BRIEFLY = "--max-update 2 --no-save".split()


def test_mbart_trains_and_generates(data, tmp_path):
    task = "--task translation_from_pretrained_bart --langs src,tgt -s src -t tgt".split()
    assert train(data, tmp_path, *task, "--max-update", 2).series("num_updates") == [1, 2]
    flags = "--cpu --batch-size 20 --beam 1 --max-len-b 3 --num-workers 0".split()
    output = run("fairseq-generate", data, *task, "--path", tmp_path / "checkpoint_last.pt", *flags).output
    assert len(re.findall("^H-", output, re.MULTILINE)) == 20


def test_denoising_trains(monolingual_data, tmp_path):
    task = "--task denoising --tokens-per-sample 16 --sample-break-mode eos --mask 0.3 --replace-length 1 --rotate 0"
    model = [*TRANSFORMER, "--arch", "bart_base", "--max-source-positions", 32]
    result = train(monolingual_data, tmp_path, *task.split(), *BRIEFLY, model=model)
    assert result.series("num_updates") == [1, 2]
    assert "(embed_positions): LearnedPositionalEmbedding(34, 16" in result.output


@pytest.mark.parametrize(("flags", "sentences"), [([], 64 + 20), (["--upsample-primary", 2], 2 * 64 + 20)])
def test_a_second_corpus_is_read(data, tmp_path, flags, sentences):
    folder = shutil.copytree(data, tmp_path / "data")
    for file in list(folder.glob("test.*")):
        file.rename(folder / file.name.replace("test", "train1"))
    result = train(folder, tmp_path, *flags, "--batch-size", 80, "--max-epoch", 1, "--no-save", criterion=STOCK)
    assert sum(result.series("bsz")) == sentences


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        (["--criterion", STOCK], "detected in output of"),
        (["--fuse-projection", "on"], "detected in output of|NaN failed"),
    ],
)
def test_a_diverged_run_ends_in_its_own_error(data, tmp_path, flags, found):
    result = train(data, tmp_path, *flags, "--optimizer", "sgd", "--lr", 1e30, "--max-update", 5, check=False)
    assert result.output.rstrip().endswith("FloatingPointError: gradients are Nan/Inf")
    assert re.search(found, result.output)
    assert "StopIteration" not in result.output
