"""`--corpus-weights`, against the stock criterion. The oracle tells a row's corpus from its tokens."""

import math
import pickle
import shutil

import numpy as np
import pytest
import torch
from fairseq import tasks
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.data import data_utils

from tests.support.building import logged
from tests.support.commands import run
from tests.support.corpora import batches, configure, data_of, flags_of, set_up
from tests.support.ranks import train_on_two_ranks
from tests.support.training import train
from xentw.weights.corpora import corpus_weights

# The corpus that is doubled, and the other.
CORPORA = {
    "translation": ("train1", "train"),
    "mbart": ("train1", "train"),
    "round_robin": ("en-fr", "en-de"),
    "sampled": ("en-fr", "en-de"),
    "speech": ("train_fr", "train_de"),
    "language_model": ("train1", "train"),
}
STOCK_SMOOTHING = ("--label-smoothing", "0.1", "--smoothing-convention", "fairseq")


def doubled_rows(root, name, task, batch):
    """Whether each row is of the doubled corpus: its source is in train1, or its decoder is given the French tag."""
    if name == "language_model":  # for each target, by its place in the text
        boundary = len(np.fromfile(root / "text/train.bin", np.uint16))
        return 12 * batch["id"][:, None] + torch.arange(batch["target"].shape[1]) >= boundary
    if CORPORA[name][0] == "train1":
        second = data_utils.load_indexed_dataset(str(root / "pairs/train1.en-de.en"))
        words = range(2, len(task.source_dictionary) - (4 if name == "mbart" else 0))  # less mBART's tags and <mask>
        sides = [second, data_utils.load_indexed_dataset(str(root / "pairs/train1.en-de.de"))]
        known = [[side[index].tolist() for side in sides] for index in range(len(second))]
        rows = zip(batch["net_input"]["src_tokens"].tolist(), batch["target"].tolist(), strict=True)
        return torch.tensor([[[token for token in side if token in words] for side in row] in known for row in rows])
    tag = task.target_dictionary.index("<lang:fr>" if name == "speech" else "__fr__")
    return (batch["net_input"]["prev_output_tokens"] == tag).any(1)


def with_models(model, batch):
    return [(model, batch)] if "target" in batch else [(model.models[key], pair) for key, pair in batch.items()]


def stock_criterion(task, prefix):
    return LabelSmoothedCrossEntropyCriterion(task, False, 0.1, prefix)


def stock_sums(root, name, cfg, task, model, epoch):
    """The gradient with one corpus counted twice; and that corpus's and the other's nll and number of targets."""
    prefix, pad = cfg.criterion.ignore_prefix_size, task.target_dictionary.pad()
    stock = stock_criterion(task, prefix)
    model.zero_grad()
    sums = torch.zeros(2, 2, dtype=torch.float64)
    for part, batch in (pair for whole in epoch for pair in with_models(model, whole)):
        doubled = doubled_rows(root, name, task, batch)
        for corpus, rows in enumerate((doubled, ~doubled)):
            own = batch | {"target": batch["target"].masked_fill(~rows.reshape(len(rows), -1), pad)}
            for _ in range(2 - corpus):
                loss, _, output = stock(part, own)
                loss.backward()
            sums[corpus] += torch.tensor([output["nll_loss"], (own["target"][:, prefix:] != pad).sum()])
    assert sums.all()
    return gradient(model), sums


def gradient(model):
    return torch.cat([torch.zeros(p.numel()) if p.grad is None else p.grad.reshape(-1) for p in model.parameters()])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *(pytest.param(name, "", marks=pytest.mark.host) for name in ("round_robin", "sampled", "speech")),
        pytest.param("mbart", "", marks=pytest.mark.slow),
        ("language_model", ""),
        ("translation", "--upsample-primary 2 --num-batch-buckets 2"),
        pytest.param(
            "sampled",
            "--lang-tok-replacing-bos-eos --sampling-method temperature --virtual-epoch-size 20",
            marks=pytest.mark.slow,
        ),
        pytest.param("speech", "--config-yaml balanced.yaml", marks=pytest.mark.slow),
    ],
)
def test_a_weight_of_two_counts_a_corpus_twice(pieces, name, flags):
    doubled, other = CORPORA[name]
    cfg = configure(data_of(pieces, name), name, *STOCK_SMOOTHING, "--corpus-weights", f"{doubled}=2", *flags.split())
    task, model = set_up(cfg)
    unmarked = batches(task, model, cfg.dataset.train_subset)
    expected, sums = stock_sums(pieces, name, cfg, task, model, unmarked)

    task, model = set_up(cfg)
    criterion = task.build_criterion(cfg.criterion)
    outputs = []
    for whole, plain in zip(batches(task, model, cfg.dataset.train_subset), unmarked, strict=True):
        for (part, batch), (_, before) in zip(with_models(model, whole), with_models(model, plain), strict=True):
            assert batch["id"].tolist() == before["id"].tolist()
            loss, _, output = criterion(part, batch)
            loss.backward()
            outputs.append(output)
    assert_close(gradient(model), expected)
    metrics = logged(criterion, outputs)
    bits = (sums[:, 0] / sums[:, 1] / math.log(2)).tolist()
    assert [metrics[f"nll_loss_{doubled}"], metrics[f"nll_loss_{other}"]] == pytest.approx(bits, abs=1e-3)

    # Validation has the same outputs. Language pairs are told apart there too, and other splits weigh 1.
    for whole in batches(task, model, cfg.dataset.valid_subset, size=99):
        valid = task.valid_step(whole, model, criterion)[2]
    assert set(output) <= set(valid)
    assert (f"nll_loss_{doubled}" in logged(criterion, [valid])) == (doubled == "en-fr")
    if name == "sampled":
        french = doubled_rows(pieces, name, task, whole)
        assert whole["corpus"].tolist() == french.long().tolist()


@pytest.mark.parametrize("name", ["sampled", pytest.param("round_robin", marks=pytest.mark.slow)])
def test_two_ranks(pieces, name, tmp_path):
    """One step of SGD over the whole epoch, in which each rank sees only some of the corpora in some batches."""
    doubled, _ = CORPORA[name]
    flags = [*STOCK_SMOOTHING, "--corpus-weights", f"{doubled}=2", "--optimizer", "sgd", "--lr", 1, "--batch-size", 6]
    flags += ["--update-freq", 9, "--max-update", 1, "--ddp-backend", "legacy_ddp"]
    result = train_on_two_ranks(data_of(pieces, name), tmp_path, *flags, model=flags_of(name))
    cfg = configure(data_of(pieces, name), name, *flags)
    task, model = set_up(cfg)
    expected, sums = stock_sums(pieces, name, cfg, task, model, batches(task, model, cfg.dataset.train_subset))
    trained = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)["model"]
    step = torch.cat([(before.detach() - trained[key]).reshape(-1) for key, before in model.named_parameters()])
    assert_close(step, expected / float(sums[:, 1].sum()))
    assert result.series(f"nll_loss_{doubled}") == pytest.approx(
        [float(sums[0, 0] / sums[0, 1]) / math.log(2)], abs=1e-3
    )


def test_a_block_that_spans_two_corpora_after_a_bos_token(pieces):
    flags = "--add-bos-token --pad-to-fixed-bsz --batch-size 20"
    cfg = configure(pieces / "text", "language_model", *STOCK_SMOOTHING, "--corpus-weights", "train1=2", *flags.split())
    task, model = set_up(cfg)
    criterion, stock = task.build_criterion(cfg.criterion), stock_criterion(task, 0)
    task.load_dataset("train", combine=True)
    dataset, pad = task.dataset("train"), task.target_dictionary.pad()
    batch = dataset.collater([dataset[index] for index in range(len(dataset))])
    loss, _, output = criterion(model, batch)
    loss.backward()
    found = gradient(model)

    # In order, the blocks spell out train and then train1. A block's `<s>` goes with its first token.
    boundary = len(np.fromfile(pieces / "text/train.bin", np.uint16))
    assert boundary % 12
    second = torch.arange(12 * len(batch["target"])).reshape(-1, 12) >= boundary
    second = torch.cat([second[:, :1], second], 1) & (batch["target"] != pad)
    model.zero_grad()
    for target in (batch["target"], batch["target"].masked_fill(~second, pad)):
        loss, _, own = stock(model, batch | {"target": target})
        loss.backward()
    assert_close(found, gradient(model))
    bits = float(own["nll_loss"] / second.sum()) / math.log(2)
    assert logged(criterion, [output])["nll_loss_train1"] == pytest.approx(bits, abs=1e-3)


@pytest.mark.parametrize("kind", [pytest.param("sentence", marks=pytest.mark.slow), "token"])
def test_they_multiply_data_weights(pieces, tmp_path, kind):
    folder = shutil.copytree(pieces / "pairs", tmp_path / "pairs")
    for split, weight in (("train", "0.5"), ("train1", "3")):
        targets = data_utils.load_indexed_dataset(str(folder / f"{split}.en-de.de"))
        lines = [f"{weight} " * (size if kind == "token" else 1) + "\n" for size in targets.sizes.tolist()]
        (folder / f"{split}.quality").write_text("".join(lines))
    flags = ["--task", "translation_w", "--data-weights", "quality", "--data-weights-type", kind, *STOCK_SMOOTHING]
    # Together 1 and 2. The scheme gives every class 1, and makes the task count its targets.
    flags += ["--corpus-weights", f"train=2,train1={2 / 3}", "--class-weight-scheme", "effective_number"]
    cfg = configure(folder, "translation", *flags, "--class-weight-param", 0)
    task, model = set_up(cfg)
    criterion = task.build_criterion(cfg.criterion)
    epoch = batches(task, model, "train")
    expected, _ = stock_sums(tmp_path, "translation", cfg, task, model, epoch)
    model.zero_grad()
    for batch in epoch:
        criterion(model, batch)[0].backward()
    assert_close(gradient(model), expected)
    copy = pickle.loads(pickle.dumps(task.dataset("train")))  # as for a spawned loader worker
    assert sorted(copy.collater([copy[0], copy[20]])["corpus"].tolist()) == [0, 1]
    with pytest.raises(RuntimeError, match="needs batches from"):
        criterion(model, {key: value for key, value in batch.items() if key != "corpus"})


@pytest.mark.slow
def test_validating_one_pair_without_the_training_data(pieces, tmp_path):
    flags = ["--corpus-weights", "en-fr=2", "--class-weight-scheme", "inverse", "--max-epoch", 2, "--num-workers", 1]
    result = train(data_of(pieces, "sampled", shards=True), tmp_path, *flags, model=flags_of("sampled"))
    folder = shutil.copytree(pieces / "pairs", tmp_path / "pairs", ignore=shutil.ignore_patterns("train*"))
    flags = ["--path", tmp_path / "checkpoint_last.pt", "--cpu", "--batch-size", 8, "--log-format", "json"]
    flags += ["--task", "translation_multi_simple_epoch", "-s", "en", "-t", "fr", "--num-workers", 0]
    output = run("fairseq-validate", folder, *flags)
    assert "the counts in the checkpoint" in output.output
    assert output.series("valid_nll_loss", "valid") == result.series("valid_nll_loss_en-fr", "valid")[-1:]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("translation", "names 'train2', but the corpora are train, train1$"),
        ("denoising", "not for DenoisingTask"),
    ],
)
def test_an_unknown_name_stops_the_start(pieces, name, message):
    cfg = configure(data_of(pieces, name), name, "--corpus-weights", "train2=2")
    with pytest.raises(ValueError, match=message):
        tasks.setup_task(cfg.task).build_criterion(cfg.criterion)


def test_the_flag_as_people_type_it():
    assert corpus_weights(" bt:en-de = 5e-1, a=0,", ["a", "b", "bt:en-de"]).tolist() == [0, 1, 0.5]
    for text, message in {
        "a=0,5": "decimal points, but has '5'",
        "a:2": "NAME=WEIGHT",
        "a=2;b=3": "the corpora are a, b",
        "a=1,a=2": "twice",
        "a=-1": "not negative",
        "a=nan": "finite",
        "a=1e39": "finite",
        "a=1e-46": "too small for fp32",
        "a=0,b=0": "nothing would be learned",
    }.items():
        with pytest.raises(ValueError, match=message):
            corpus_weights(text, ["a", "b"])


def test_the_weights_are_a_fact_that_ranks_compare(pieces):
    cfg = configure(data_of(pieces, "translation"), "translation")

    def facts(text):
        cfg.criterion.corpus_weights = text
        return tasks.setup_task(cfg.task).build_criterion(cfg.criterion).checkpoint_facts

    assert facts("train=2") == facts("train1=1, train=2.0") != facts("train1=2")
