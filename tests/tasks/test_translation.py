"""Each weight here is a function of the target's text, so a batch shows by itself whether its weights are in place."""

import functools
import re
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import xentw.plugin  # noqa: F401
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, logged
from tests.support.ranks import start_ranks
from tests.support.training import CRITERION, STOCK, binarise, train, train_arguments, write_corpus

WEIGHTED = ("--task", "translation_w", "--data-weights")


def token_weight(token):
    """Half precision cannot hold any of these."""
    return 0.5001 + int(token[1:]) / 8 if token.startswith("t") else 1.0


def sentence_weight(tokens):
    return sum((position + 1) * token_weight(token) for position, token in enumerate(tokens)) / 16


def write_weights(text_file, folder, split):
    sentences = [line.split() for line in text_file.read_text().splitlines()]
    (folder / f"{split}.sentence").write_text("".join(f"{sentence_weight(words):.8f}\n" for words in sentences))
    lines = [" ".join(f"{token_weight(word):.4f}" for word in words) for words in sentences]
    end = " 1" if split == "train1" else ""  # one file spells out the weight of </s>
    (folder / f"{split}.token").write_text("".join(f"{line}{end}\n" for line in lines))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Two shards of different text. The first has a second part, train1; the second has odd sentences."""
    root = tmp_path_factory.mktemp("shards")
    texts = [write_corpus(root / f"text{seed}", (("train", 400), ("valid", 12), ("test", 20)), seed) for seed in (1, 2)]
    for language, lines in (("src", "s1\ns2 s3\n"), ("tgt", "t1 <pad> t2 t3 t4 t5 t6 t7 t8 t9\n\n")):
        with (texts[1] / f"train.{language}").open("a") as file:
            file.write(lines)
    first = binarise(texts[0], root / "first")
    dictionaries = ["--srcdict", first / "dict.src.txt", "--tgtdict", first / "dict.tgt.txt"]
    second = binarise(texts[1], root / "second", *dictionaries)
    for file in second.glob("test.*"):
        shutil.copy(file, first / file.name.replace("test", "train1"))
    write_weights(texts[1] / "test.tgt", first, "train1")
    for text, folder in zip(texts, (first, second), strict=True):
        for split in ("train", "valid"):
            write_weights(text / f"{split}.tgt", folder, split)
    return first, second


def setup_task(data, kind="token", **changes):
    """`changes` are task options, set after parsing, which is slow."""
    cfg = configuration().task.copy()
    for name, value in {"data": str(data), "data_weights": kind, "data_weights_type": kind, **changes}.items():
        cfg[name] = value
    return tasks.setup_task(cfg)


@functools.cache
def configuration():
    arguments = train_arguments("data", "unused", *WEIGHTED, "token", "--upsample-primary", "1")
    return convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), arguments))


CONDITIONS = {
    # name: the task's options, the iterator's options, and the number of sentences
    "shuffled": ({}, {}, 420),
    "left padding": ({"left_pad_target": True, "left_pad_source": False}, {}, 420),
    "upsampled": ({"upsample_primary": 3}, {}, 1220),
    "filtered": ({}, {"max_positions": (5, 5), "ignore_invalid_inputs": True}, None),
    "second shard": ({}, {"epoch": 2}, 402),
    "second shard, left padding": ({"left_pad_target": True}, {"epoch": 2}, 402),
    "second of two ranks": ({}, {"num_shards": 2, "shard_id": 1}, None),
    "loader process": ({}, {"num_workers": 1}, 420),
    "buckets": ({"num_batch_buckets": 2, "required_seq_len_multiple": 3, "upsample_primary": 2}, {}, 820),
    "buckets, left padding": ({"num_batch_buckets": 2, "left_pad_target": True}, {}, 420),
    "validation in the second shard's epoch": ({}, {"epoch": 2, "split": "valid"}, 12),
}


@pytest.mark.parametrize(
    ("kind", "condition"),
    [
        *(pytest.param("token", name, marks=pytest.mark.slow if "process" in name else ()) for name in CONDITIONS),
        *(("sentence", name) for name in ("upsampled", "second shard, left padding")),
    ],
)
def test_no_weight_lands_on_a_wrong_row_or_token(shards, kind, condition):
    changes, iteration, expected_sentences = CONDITIONS[condition]
    iteration = dict(iteration)
    split = iteration.pop("split", "train")
    task = setup_task(":".join(map(str, shards)), kind, **changes)
    task.load_dataset(split, epoch=iteration.get("epoch", 1), combine=split == "train")
    batches = task.get_batch_iterator(task.dataset(split), max_tokens=128, **iteration).next_epoch_itr(shuffle=True)
    sentences = 0
    for batch in filter(None, batches):
        assert batch["position_weight"].dtype == torch.float64
        for target, weights in zip(batch["target"], batch["position_weight"].numpy(), strict=True):
            kept = np.flatnonzero(target != task.tgt_dict.pad())
            span = slice(kept[0], kept[-1] + 1)
            tokens = [task.tgt_dict[index] for index in target[span]]
            if kind == "token":
                assert weights[span].tolist() == pytest.approx(list(map(token_weight, tokens)), rel=1e-12)
            else:
                assert weights.tolist() == pytest.approx([sentence_weight(tokens[:-1])], abs=1e-8)
            sentences += 1
    assert sentences == expected_sentences if expected_sentences else 0 < sentences < 420


@pytest.mark.host
def test_the_end_of_a_sentence_weighs_one(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, **_):
            return (torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(1, 3, 4),)

        def get_normalized_probs(self, net_output, log_probs):
            return net_output[0].log_softmax(-1)

        def get_targets(self, sample, _):
            return sample["target"]

    for language in ("src", "tgt"):
        (tmp_path / f"dict.{language}.txt").write_text("")
        (tmp_path / f"train.src-tgt.{language}").write_text("</s> <unk>\n")  # 2, 3, and then the real end
    (tmp_path / "train.token").write_text("0.5 2\n")
    task = setup_task(tmp_path, source_lang="src", target_lang="tgt", dataset_impl="raw")
    task.load_dataset("train")
    batch = task.dataset("train").collater([task.dataset("train")[0]])
    loss, *_ = task.build_criterion(configuration().criterion)(Model(), batch)
    assert loss.item() == pytest.approx(3.638541, abs=1e-6)


def test_training_with_token_weights_equals_training_with_the_same_class_weights(shards, tmp_path):
    precision = ["--fp16", "--fp16-init-scale=4", "--fp16-no-flatten-grads"]
    (tmp_path / "classes").write_text("".join(f"t{word} {token_weight(f't{word}'):.4f}\n" for word in range(40)))
    data = ":".join(map(str, shards))
    flags = ["--max-epoch", "2", "--batch-size", "128", "--upsample-primary", "2", "--label-smoothing", "0.1"]
    by_token = train(data, tmp_path / "token", *flags, *precision, *WEIGHTED, "token", "--data-weights-type", "token")
    by_class = train(data, tmp_path / "class", *flags, *precision, "--class-weights", tmp_path / "classes")
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(by_token, tag), logged(by_class, tag))
    assert by_token.series("valid_loss", "valid") != by_token.series("valid_nll_loss", "valid")


@pytest.mark.slow
def test_only_training_needs_a_weights_file(text, data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    write_weights(text / "train.tgt", data, "train")
    result = train(data, tmp_path, *WEIGHTED, "sentence", "--max-update", "2")
    assert result.series("loss") != result.series("nll_loss")
    assert result.series("valid_loss", "valid") == result.series("valid_nll_loss", "valid")
    (data / "train.sentence").unlink()
    flags = [
        "--path",
        tmp_path / "checkpoint_last.pt",
        "--cpu",
        "--beam",
        "1",
        "--max-len-b",
        "3",
        "--num-workers",
        "0",
    ]
    for task in ([], [*WEIGHTED, "sentence"]):
        assert run("fairseq-generate", data, *flags, *task).output.count("\nH-") == 20


def test_a_checkpoint_is_told_of_edited_validation_weights(shards, tmp_path):
    data = shutil.copytree(shards[0], tmp_path / "data")
    facts = []
    for weight in (1, 1, 2):
        (data / "valid.sentence").write_text(f"{weight}\n" * 12)
        task = setup_task(data, "sentence")
        task.load_dataset("valid")
        facts.append(task.checkpoint_facts["weights of valid"])
    assert facts[0] == facts[1] != facts[2]


def test_training_weights_are_a_fact_before_any_shard_is_loaded(shards, tmp_path):
    copies = [shutil.copytree(shard, tmp_path / shard.name) for shard in shards]

    def facts(folders):
        return setup_task(":".join(map(str, folders)), "sentence").checkpoint_facts

    seen = [facts(shards)]
    assert facts(copies) == seen[0]
    for file in ("first/train.sentence", "first/train1.sentence", "second/train.sentence"):
        (tmp_path / file).write_text("2" + (tmp_path / file).read_text())
        assert facts(copies) not in seen
        seen.append(facts(copies))


@pytest.mark.slow
def test_ranks_with_different_weights_stop(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    for rank in range(2):
        (copy / f"train.of{rank}").write_text(f"{rank + 1}\n" * 64)
    own = [["--data-weights", f"of{rank}"] for rank in range(2)]
    for process in start_ranks(copy, tmp_path, "--task", "translation_w", "--max-update", 1, own_flags=own):
        result = process.finish(check=False)
        assert result.returncode != 0
        assert re.search("training data weights.* differ from those of rank 0", result.output)
        assert not result.records("train_inner")


def test_a_fault_in_a_later_shard_stops_the_first_epoch(shards, tmp_path):
    second = shutil.copytree(shards[1], tmp_path / "second")
    (second / "train.sentence").write_text("1\n")
    with pytest.raises(ValueError, match=r"second/train\.sentence: .* each of 402 target sentences"):
        setup_task(f"{shards[0]}:{second}", "sentence").load_dataset("train", epoch=1)


@pytest.mark.parametrize("kind", ["sentence", "token"])
def test_a_type_without_weights_stops_training_only(shards, kind):
    task = setup_task(shards[0], kind, data_weights=None)
    task.load_dataset("valid")
    with pytest.raises(ValueError, match="--data-weights-type does nothing without --data-weights"):
        task.load_dataset("train")
    setup_task(shards[0], data_weights=None, data_weights_type=None).load_dataset("train")


def test_bad_input(shards, tmp_path):
    with pytest.raises(ValueError, match="sentence or token, got 'word'"):
        setup_task(shards[0], "word")
    with pytest.raises(ValueError, match=r"train\.sentence, line 1: expected \d weights"):
        setup_task(shards[0], data_weights="sentence").load_dataset("train")
    with pytest.raises(FileNotFoundError, match=r"train\.missing: no such file"):
        setup_task(shards[0], data_weights="missing").load_dataset("train")
    with pytest.raises(FileNotFoundError, match=rf"not found: train .{tmp_path}"):
        setup_task(f"{shards[0]}:{tmp_path}").load_dataset("train", epoch=1)


def test_a_criterion_that_would_ignore_the_weights_is_refused(shards):
    stock = Namespace(criterion=STOCK, sentence_avg=False)
    with pytest.raises(ValueError, match=f"would ignore --data-weights; use --criterion {CRITERION}"):
        setup_task(shards[0]).build_criterion(stock)
