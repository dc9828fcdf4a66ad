"""Tasks other than translation, under real `fairseq-train`, against their stock criterions."""

import re
from pathlib import Path

import fairseq
import pytest

from tests.support.building import BART, MASKED_LM
from tests.support.comparing import assert_same_logs, assert_same_parameters, logged
from tests.support.ranks import train_on_two_ranks
from tests.support.training import STOCK, TRANSFORMER, binarise, train

pytestmark = pytest.mark.host

SHORT = "--max-update 4 --optimizer sgd --lr 0.5 --no-save".split()
EXPERTS = [
    *("--user-dir", Path(fairseq.__file__).parent / "examples/translation_moe/translation_moe_src"),
    *"--task translation_moe --num-experts 2 --mean-pool-gating-network --mean-pool-gating-network-dropout 0.1".split(),
]
DENOISING = "--task denoising --tokens-per-sample 16 --sample-break-mode eos --mask 0.3 --replace-length 1 --rotate 0"


def compare(data, tmp_path, model, keys, smoothing=("--label-smoothing", 0.1), stock=STOCK):
    ours = train(data, tmp_path, *SHORT, *smoothing, "--smoothing-convention", "fairseq", model=model)
    theirs = train(data, tmp_path, *SHORT, *smoothing, model=model, criterion=stock)
    for run in (ours, theirs):  # the experts' shares are a list, where all else is a number
        run.output = re.sub(r', "\w*posterior": \[.*?\]', "", run.output)
    for tag, prefix in (("train_inner", ""), ("valid", "valid_")):
        names = [prefix + key for key in keys] + ["gnorm"] * (not prefix)
        assert_same_logs(*([{name: row[name] for name in names} for row in logged(run, tag)] for run in (ours, theirs)))
    return ours


@pytest.mark.parametrize("method", ["hMoElp", pytest.param("sMoElp", marks=pytest.mark.slow)])
def test_a_mixture_of_experts(data, tmp_path, method):
    ours = compare(data, tmp_path, [*TRANSFORMER, *EXPERTS, "--method", method], ["loss", "wpb"])
    assert "ppl" not in ours.records("train_inner")[0]  # the task logs no nll, which stock shows as a perplexity of 1


def test_masked_lm(monolingual_data, tmp_path):
    ours = compare(monolingual_data, tmp_path, MASKED_LM, ["loss", "wpb"], smoothing=(), stock="masked_lm")
    assert "fused projection" in ours.output
    assert ours.series("nll_loss") == ours.series("loss")


def test_denoising(monolingual_data, tmp_path):
    ours = compare(monolingual_data, tmp_path, [*BART, *DENOISING.split()], ["loss", "nll_loss", "wpb"])
    assert "fused projection" in ours.output


def test_mbart_fine_tuning(text, tmp_path):
    data = binarise(text, tmp_path / "data", "--joined-dictionary")
    task = "--task translation_from_pretrained_bart --langs src,tgt -s src -t tgt --arch mbart_base".split()
    assert "fused projection" in compare(data, tmp_path, [*BART, *task], ["loss", "nll_loss", "wpb"]).output


@pytest.mark.slow
def test_masked_lm_on_two_ranks_with_a_heartbeat(monolingual_data, tmp_path):
    flags = "--max-update 2 --optimizer sgd --lr 0.5 --batch-size 4 --fuse-projection on".split()
    ranks = "--ddp-backend pytorch_ddp --find-unused-parameters --heartbeat-timeout 600".split()
    one = train(monolingual_data, tmp_path / "one", *flags, "--update-freq", 2, model=MASKED_LM)
    two = train_on_two_ranks(monolingual_data, tmp_path / "two", *flags, *ranks, model=MASKED_LM)
    assert_same_logs(logged(two), logged(one))
    assert_same_parameters(tmp_path / "two", tmp_path / "one", atol=1e-5)
