"""Tasks other than translation, under real `fairseq-train`, against their stock criterions."""

import re
from pathlib import Path

import fairseq
import pytest

from tests.support.building import BART, MASKED_LM
from tests.support.commands import Process, run
from tests.support.comparing import assert_same_logs, assert_same_parameters, logged
from tests.support.ranks import free_port, train_on_two_ranks
from tests.support.training import STOCK, TRANSFORMER, binarise, train

SHORT = "--max-update 4 --optimizer sgd --lr 0.5 --no-save".split()
EXPERTS = [
    *("--user-dir", Path(fairseq.__file__).parent / "examples/translation_moe/translation_moe_src"),
    *"--task translation_moe --num-experts 2 --mean-pool-gating-network --mean-pool-gating-network-dropout 0.1".split(),
]
DENOISING = "--task denoising --tokens-per-sample 16 --sample-break-mode eos --mask 0.3 --replace-length 1 --rotate 0"


def compare(data, tmp_path, model, keys, smoothing=("--label-smoothing", 0.1), stock=STOCK):
    ours = train(data, tmp_path, *SHORT, *smoothing, "--smoothing-convention", "fairseq", model=model)
    theirs = train(data, tmp_path, *SHORT, *smoothing, model=model, criterion=stock)
    for each in (ours, theirs):  # the experts' shares are a list, where all else is a number
        each.output = re.sub(r', "\w*posterior": \[.*?\]', "", each.output)
    for tag, prefix in (("train_inner", ""), ("valid", "valid_")):
        names = [prefix + key for key in keys] + ["gnorm"] * (not prefix)
        assert_same_logs(
            *([{name: row[name] for name in names} for row in logged(each, tag)] for each in (ours, theirs))
        )
    return ours


@pytest.mark.host
def test_a_mixture_of_experts(data, tmp_path):
    ours = compare(data, tmp_path, [*TRANSFORMER, *EXPERTS, "--method", "sMoElp"], ["loss", "wpb"])
    assert "ppl" not in ours.records("train_inner")[0]  # the task logs no nll, which stock shows as a perplexity of 1


@pytest.mark.slow
def test_masked_lm(monolingual_data, tmp_path):
    ours = compare(monolingual_data, tmp_path, MASKED_LM, ["loss", "wpb"], smoothing=(), stock="masked_lm")
    assert "fused projection" in ours.output
    assert ours.series("nll_loss") == ours.series("loss")


@pytest.mark.slow
def test_denoising(monolingual_data, tmp_path):
    ours = compare(monolingual_data, tmp_path, [*BART, *DENOISING.split()], ["loss", "nll_loss", "wpb"])
    assert "fused projection" in ours.output


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_mixture_of_experts_stops_for_a_divisor_that_it_would_ignore(data, tmp_path):
    flags = [*SHORT, *EXPERTS, "--method", "hMoElp", "--normalize-by", "weights"]
    result = train(data, tmp_path, *flags, check=False)
    assert result.returncode
    assert "would do nothing: --normalize-by" in result.output.splitlines()[-1]
    assert not result.records("train_inner")
    assert not list(tmp_path.glob("*.pt"))


@pytest.mark.host
def test_a_non_autoregressive_task_names_its_criterion(data, tmp_path):
    result = train(data, tmp_path, "--task", "translation_lev", "--arch", "levenshtein_transformer", check=False)
    assert result.returncode
    assert result.output.splitlines()[-1].endswith("use --criterion nat_loss")


@pytest.mark.host
@pytest.mark.slow
def test_two_ranks_of_fairseq_validate_gather_many_histograms(data, tmp_path):
    train(data, tmp_path, "--max-update", 1, "--report-median-ppl")
    flags = [data, "--path", tmp_path / "checkpoint_last.pt", "--task", "translation", "--cpu", "--log-format", "json"]
    flags += ["--batch-size", 2, "--required-batch-size-multiple", 1, "--num-workers", 0]
    one = run("fairseq-validate", *flags)
    flags += ["--distributed-backend", "gloo", "--distributed-no-spawn", "--distributed-world-size", 2]
    flags += ["--distributed-init-method", f"tcp://127.0.0.1:{free_port()}"]
    ranks = [Process("fairseq-validate", *flags, "--distributed-rank", rank) for rank in range(2)]
    first, _ = [rank.finish(timeout=200) for rank in ranks]
    assert "distributed init" in first.output
    assert first.series("valid_median_ppl", "valid") == one.series("valid_median_ppl", "valid") != []
