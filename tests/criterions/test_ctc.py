"""Joint CTC, against fairseq's `label_smoothed_cross_entropy_with_ctc` on a speech task."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.building import assert_same_step, build, step, with_speech_model
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, assert_same_parameters, logged
from tests.support.manual import commands_with
from tests.support.ranks import train_on_two_ranks
from tests.support.training import COMMON, train
from xentw.criterions import named_terms as ctc

OURS, UPSTREAM = "label_smoothed_xent_w_with_ctc", "label_smoothed_cross_entropy_with_ctc"
SPEECH = (
    "--task speech_to_text --arch s2t_transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16"
    " --encoder-ffn-embed-dim 32 --encoder-attention-heads 2 --decoder-attention-heads 2 --conv-channels 8"
    " --dropout 0 --attention-dropout 0 --activation-dropout 0"
).split()
JOINT = "--ctc-weight 0.3 --label-smoothing 0.1 --report-accuracy".split()
TAGGED = "--config-yaml tagged.yaml --ignore-prefix-size 1".split()
AS_UPSTREAM = ["--smoothing-convention", "fairseq"]


def write_speech(folder):
    """Random filter banks with random words. The first utterance of each split is too short for its text."""
    generator = np.random.default_rng(0)
    words = [f"t{index}" for index in range(12)]
    (folder / "dict.txt").write_text(
        "".join(f"{token} {99 - 7 * index}\n" for index, token in enumerate([*words, "<lang:de>", "<lang:fr>"]))
    )
    config = "vocab_filename: dict.txt\ninput_feat_per_channel: 8\ninput_channels: 1\n"
    (folder / "config.yaml").write_text(config)
    (folder / "tagged.yaml").write_text(config + "prepend_tgt_lang_tag: true\n")
    for split, size in (("train", 24), ("valid", 8)):
        rows = ["id\taudio\tn_frames\ttgt_text\ttgt_lang"]
        for index in range(size):
            path, frames = folder / f"audio-{split}{index}.npy", 40 + index if index else 4
            np.save(path, generator.normal(size=(frames, 8)).astype(np.float32))
            text = " ".join(generator.choice(words, generator.integers(2, 6)))
            rows.append(f"{index}\t{path}\t{frames}\t{text}\t{'de' if index % 2 else 'fr'}")
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")
    return folder


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return write_speech(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module")
def built(speech):
    return build(speech, *TAGGED, model=SPEECH, stock=["--criterion", UPSTREAM, *JOINT])


def criterion_with(task, **flags):
    return ctc.LabelSmoothedXentWWithCtcCriterion(ctc.LabelSmoothedXentWWithCtcConfig(**flags), task)


@pytest.mark.host
@pytest.mark.slow
def test_it_resumes_upstreams_checkpoint_and_logs_upstreams_losses(speech, tmp_path):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    train(speech, theirs, *JOINT, *TAGGED, "--max-epoch", 1, model=SPEECH, criterion=UPSTREAM)
    shutil.copytree(theirs, ours)
    flags = [*JOINT, *TAGGED, "--max-epoch", 3]
    expected = train(speech, theirs, *flags, model=SPEECH, criterion=UPSTREAM)
    found = train(speech, ours, *flags, *AS_UPSTREAM, model=SPEECH, criterion=OURS)
    assert "loss from the fused projection" in found.output
    assert found.series("num_updates") == [4, 5, 6, 7, 8, 9]
    assert min(found.series("ctc_loss")) > 0.1
    assert_same_logs(logged(found), logged(expected))
    for key in ("valid_loss", "valid_nll_loss", "valid_ctc_loss"):
        assert found.series(key, "valid") == pytest.approx(expected.series(key, "valid"), abs=0.0011)


@pytest.mark.slow
def test_two_ranks_equal_one(speech, tmp_path):
    """An epoch of three batches ends with a dummy on rank 1."""
    flags = [*JOINT, *TAGGED, *"--max-epoch 2 --optimizer sgd --lr 0.1 --class-weight-scheme inverse_sqrt".split()]
    one = train(speech, tmp_path / "one", *flags, "--update-freq", 2, model=SPEECH, criterion=OURS)
    ranks = ["--ddp-backend", "pytorch_ddp", "--find-unused-parameters"]
    two = train_on_two_ranks(speech, tmp_path / "two", *flags, *ranks, model=SPEECH)
    assert len(two.series("ctc_loss")) == 4
    assert_same_logs(logged(two), logged(one))
    assert_same_parameters(tmp_path / "two", tmp_path / "one", atol=1e-5)


def test_a_blank_in_the_target_is_left_out(built):
    """`prepend_bos_and_append_tgt_lang_tag` starts each target with <s>, which is the blank."""
    target, lengths = built.sample["target"], built.sample["target_lengths"]
    inputs = built.sample["net_input"]
    sample = built.sample | {"target": F.pad(target, (1, 0), value=0), "target_lengths": lengths + 1}
    sample["net_input"] = inputs | {"prev_output_tokens": F.pad(inputs["prev_output_tokens"], (1, 0), value=2)}
    log_probs, frames = built.model.get_ctc_output(built.model(**inputs), sample)
    expected = F.ctc_loss(log_probs, target, frames, lengths, reduction="sum", zero_infinity=True)
    torch.testing.assert_close(criterion_with(built.task)(built.model, sample).logging_output["ctc_loss"], expected)


@pytest.mark.parametrize("fuse", ["on", "off"])
def test_a_step_has_upstreams_gradient(built, fuse):
    flags = {"ctc_weight": 0.3, "label_smoothing": 0.1, "smoothing_convention": "fairseq", "ignore_prefix_size": 1}
    ours = criterion_with(built.task, fuse_projection=fuse, **flags)
    assert_same_step(*(step(criterion, built.model, built.sample) for criterion in (ours, built.stock)))


@pytest.mark.parametrize("unit", ["sentence", "token"])
def test_a_sentences_term_has_the_mean_weight_of_its_targets(built, unit):
    target, lengths = built.sample["target"], built.sample["target_lengths"]
    weight = torch.rand(target.shape if unit == "token" else (len(target), 1), generator=torch.manual_seed(0))
    sample = built.sample | {"position_weight": weight}
    log_probs, frames = built.model.get_ctc_output(built.model(**sample["net_input"]), sample)
    expected = F.ctc_loss(log_probs, target, frames, lengths, reduction="none", zero_infinity=True)
    expected = expected * torch.stack(
        [row[1:end].mean() for row, end in zip(weight.expand_as(target), lengths, strict=True)]
    )
    assert (expected == 0).sum() == 1

    joint, plain = (criterion_with(built.task, ctc_weight=value, ignore_prefix_size=1) for value in (2.0, 0.0))
    losses, size, output = joint(built.model, sample, reduce=False)
    added = losses - plain(built.model, sample, reduce=False).loss
    torch.testing.assert_close(added.view(len(target), -1).sum(1), 2 * expected)
    torch.testing.assert_close(output["ctc_loss"], 2 * expected.sum())
    torch.testing.assert_close(joint(built.model, sample).loss, losses.sum())
    assert size == sample["ntokens"] - len(target)


def test_a_bad_weight_and_a_model_without_a_head_are_refused(data):
    translator = build(data)
    with pytest.raises(ValueError, match=r"--ctc-weight must be .* -1"):
        criterion_with(translator.task, ctc_weight=-1.0)
    for headless in (translator, with_speech_model(translator, tied=False)):
        with pytest.raises(RuntimeError, match="needs a model with a CTC head"):
            criterion_with(headless.task)(headless.model, headless.sample)


@pytest.mark.slow
def test_the_manuals_command_runs_with_a_tiny_model(speech, tmp_path):
    shutil.copytree(speech, tmp_path / "data")
    sizes = SPEECH[SPEECH.index("--encoder-layers") :]
    (command,) = commands_with(
        "terms.md", "--arch s2t_transformer_s", [*sizes, *COMMON, "--max-update", "1", "--no-save"]
    )
    assert run(*command, cwd=tmp_path).series("ctc_loss")[0] > 0
