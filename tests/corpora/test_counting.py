"""The counts are those of the batches that fairseq itself collates."""

import random
import shutil

import numpy as np
import pytest
import torch
from fairseq import tasks

from tests.support.corpora import TASKS, batches, configure, data_of, pair_batches, set_up, weighting_of
from xentw.cli.main import main
from xentw.corpora import rows
from xentw.corpora.counting import count_targets
from xentw.weights import Vocabulary, class_weights

EXACT = [name for name in TASKS if name != "masked_lm"]
INVERSE = ("--class-weight-scheme", "inverse")


def collated_counts(cfg, task, model, epochs):
    targets = [
        pair["target"][:, cfg.criterion.ignore_prefix_size :].reshape(-1)
        for number in range(1, epochs + 1)
        for batch in batches(task, model, cfg.dataset.train_subset, number)
        for pair in pair_batches(batch)
    ]
    counts = torch.cat(targets).bincount(minlength=len(task.target_dictionary)).double()
    counts[task.target_dictionary.pad()] = 0
    return counts


def check(root, name, *flags):
    shards = name != "speech"
    cfg = configure(data_of(root, name, shards), name, *INVERSE, *flags)
    task, model = set_up(cfg)
    weighting = weighting_of(cfg, task)
    counts = task.state_dict()[cfg.xentw_counts]
    expected = collated_counts(cfg, task, model, 2 if shards else 1)
    assert counts.tolist() == expected.tolist()
    assert float(weighting.class_weight.double() @ expected / expected.sum()) == pytest.approx(1, rel=1e-6)


@pytest.mark.host
@pytest.mark.parametrize("name", EXACT)
def test_the_counts_are_those_of_the_batches(pieces, name):
    check(pieces, name)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("translation", "--upsample-primary 3 --max-source-positions 9 --max-target-positions 10"),
        ("translation", "--num-batch-buckets 2 --ignore-prefix-size 3"),
        ("round_robin", "--max-target-positions 9"),
        pytest.param("sampled", "--lang-tok-replacing-bos-eos --encoder-langtok src", marks=pytest.mark.slow),
        ("sampled", "--ignore-prefix-size 1 --max-target-positions 9"),
        ("speech", "--config-yaml appended.yaml --ignore-prefix-size 0 --max-source-positions 13"),
        ("language_model", "--sample-break-mode complete_doc --add-bos-token --output-dictionary-size 12"),
        ("language_model", "--sample-break-mode eos --shorten-method truncate --tokens-per-sample 6"),
        ("denoising", "--sample-break-mode none --tokens-per-sample 9"),
    ],
)
def test_flags_that_change_the_targets(pieces, name, flags, monkeypatch):
    monkeypatch.setattr(rows, "_ROWS_AT_FIRST", 3)
    monkeypatch.setattr(rows, "_TOKENS_AT_ONCE", 40)
    check(pieces, name, *flags.split())


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sampled", "--sampling-method temperature --sampling-temperature 5"),
        pytest.param("speech", "--config-yaml balanced.yaml", marks=pytest.mark.slow),
        ("masked_lm", "--mask-prob 0.5"),
    ],
)
def test_targets_drawn_at_random_get_their_expected_counts(pieces, name, flags):
    cfg = configure(data_of(pieces, name), name, *flags.split())
    task, model = set_up(cfg)
    counts = count_targets(task, cfg.dataset.train_subset, cfg.criterion.ignore_prefix_size)
    mean = collated_counts(cfg, task, model, 30).numpy() / 30
    assert np.abs(counts - mean).sum() < 0.06 * mean.sum()


def test_counting_disturbs_nothing(pieces):
    """This task sets its sampling ratios from the sizes of the shards that it has loaded so far."""

    def epochs(*flags):
        cfg = configure(data_of(pieces, "sampled", shards=True), "sampled", "--sampling-method", "temperature", *flags)
        random.seed(0)
        task, model = set_up(cfg)
        task.build_criterion(cfg.criterion)
        assert not task.datasets
        assert not task.data_manager._training_data_sizes
        draws = (random.random(), np.random.rand(), float(torch.rand(())))
        return draws, [[batch["target"].tolist() for batch in batches(task, model, "train", e)] for e in (1, 2)]

    assert epochs(*INVERSE) == epochs()


def test_a_task_that_draws_numbers_as_it_loads(pieces):
    class Drawing(tasks.translation.TranslationTask):
        def load_dataset(self, *arguments, **options):
            random.random(), np.random.rand(), torch.rand(())
            super().load_dataset(*arguments, **options)

    def draws(count):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        assert not count or count_targets(task, "train").any()
        return random.random(), np.random.rand(), float(torch.rand(()))

    task = Drawing.setup_task(configure(pieces / "pairs", "translation").task)
    assert draws(count=True) == draws(count=False)


def test_speech_reads_no_audio_and_samples_no_pieces(pieces, tmp_path, caplog):
    caplog.set_level("INFO", "xentw")
    folder = shutil.copytree(pieces / "speech", tmp_path / "speech", ignore=shutil.ignore_patterns("*.npy"))
    for manifest in folder.glob("*.tsv"):
        manifest.write_text(manifest.read_text().replace(str(pieces), str(tmp_path)))
    cfg = configure(folder, "speech")
    plain = count_targets(tasks.setup_task(cfg.task), "train_de", skip=1)
    cfg.task.config_yaml = "sampling.yaml"
    assert count_targets(tasks.setup_task(cfg.task), "train_de").tolist() == plain.tolist()
    assert "without SentencePiece's sampling" in caplog.text


def test_a_missing_later_shard_is_an_error(pieces, tmp_path):
    task = tasks.setup_task(configure(f"{pieces / 'pairs'}:{tmp_path}", "translation").task)
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        count_targets(task, "train")


def test_a_tag_beyond_the_stored_type():
    tagged = rows.Rows(np.array([5, 6, 7], dtype=np.uint16), np.array([2, 0, 1])).with_token(70_000, last=True)
    assert tagged.tokens.tolist() == [5, 6, 70_000, 70_000, 7, 70_000]


@pytest.mark.parametrize("name", ["sampled", pytest.param("speech", marks=pytest.mark.slow)])
def test_the_command_writes_the_weights_of_training(pieces, name, tmp_path):
    data, flags = data_of(pieces, name, shards=name != "speech"), TASKS[name].task_flags.split()
    assert main(["weights", data, "--scheme", "inverse", "-o", str(tmp_path / "weights.npy"), *flags]) == 0
    cfg = configure(data, name, *INVERSE)
    expected = weighting_of(cfg).class_weight
    assert np.load(tmp_path / "weights.npy").astype(np.float32).tolist() == expected.tolist()


@pytest.mark.host
def test_the_command_counts_every_pair_of_a_folder_and_says_so(pieces, tmp_path, capsys):
    assert main(["weights", str(pieces / "pairs"), "--scheme", "inverse", "-o", str(tmp_path / "weights")]) == 0
    assert "counted once. For training's sampling and language tags, add its --task" in capsys.readouterr().out
    cfg = configure(pieces / "pairs", "sampled", *INVERSE, "--ignore-prefix-size", 1)
    task = tasks.setup_task(cfg.task)
    found = class_weights(Vocabulary.from_dictionary(task.target_dictionary), file=tmp_path / "weights")
    assert found.float().tolist() == weighting_of(cfg, task).class_weight.tolist()
