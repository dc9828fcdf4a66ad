"""Tiny English, German and French data in the layout of each kind of task, and those tasks' flags."""

import collections
import logging
import random
from typing import NamedTuple

import numpy as np
import sentencepiece
import torch
import yaml
from fairseq import options, tasks, utils
from fairseq.data import Dictionary, indexed_dataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from tests.support.training import COMMON, CRITERION, TRANSFORMER
from xentw.criterions.weighting import Weighting

_LETTERS = {"en": "abcde", "de": "efghi", "fr": "eklmn"}
# The number of sentences in each file. German has three times the French, so that a round robin comes out even.
_SIZES = {("train", "de"): 16, ("train1", "de"): 8, ("train", "fr"): 8, ("valid", "de"): 5, ("valid", "fr"): 3}
_DECODER = (
    "--decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 16 --decoder-attention-heads 2 --dropout 0"
)
_TINY = " ".join(TRANSFORMER[2:])
_PAIRS = "--lang-pairs en-de,en-fr --decoder-langtok"
_DENOISING = f"--arch bart_base {_TINY} --attention-dropout 0 --mask 0.3 --rotate 0"


class Layout(NamedTuple):
    folder: str
    task_flags: str
    model_flags: str


TASKS = {
    "translation": Layout("pairs", "--task translation -s en -t de", f"--arch transformer {_TINY}"),
    "mbart": Layout(
        "pairs",
        "--task translation_from_pretrained_bart -s en -t de --langs en,de,fr --prepend-bos",
        f"--arch mbart_base {_TINY} --attention-dropout 0",
    ),
    "round_robin": Layout(
        "pairs", f"--task multilingual_translation {_PAIRS}", f"--arch multilingual_transformer {_TINY}"
    ),
    "sampled": Layout("pairs", f"--task translation_multi_simple_epoch {_PAIRS}", f"--arch transformer {_TINY}"),
    "speech": Layout(
        "speech",
        "--task speech_to_text --train-subset train_de,train_fr",
        f"--arch s2t_transformer {_TINY} --conv-channels 8 --ignore-prefix-size 1 --valid-subset valid_de",
    ),
    "language_model": Layout(
        "text", "--task language_modeling --tokens-per-sample 12", f"--arch transformer_lm {_DECODER}"
    ),
    "denoising": Layout("text", "--task denoising --tokens-per-sample 24 --replace-length 1", _DENOISING),
    "masked_lm": Layout(
        "text",
        "--task masked_lm --tokens-per-sample 12",
        "--arch roberta --encoder-layers 1 --encoder-embed-dim 8 --encoder-ffn-embed-dim 8 --encoder-attention-heads 2",
    ),
}


def write_corpora(root, dictionary_kind):
    """`pairs`, `text` and `speech`, and second shards `pairs2` and `text2`.

    The dictionary is "pieces", from SentencePiece with a dummy count throughout, or "joined", with every language's.
    """
    generator = random.Random(0)

    def sentence(language):
        words = (generator.choices(_LETTERS[language], (9, 5, 3, 2, 1), k=2) for _ in range(generator.randint(1, 6)))
        return " ".join(map("".join, words))

    root.mkdir(parents=True, exist_ok=True)
    text = [sentence(language) for language in _LETTERS for _ in range(40)]
    with (root / "pieces.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text), model_writer=file, vocab_size=36, num_threads=1, minloglevel=2
        )
    model = sentencepiece.SentencePieceProcessor(str(root / "pieces.model"))
    counts = collections.Counter(piece for line in text for piece in model.encode(line, out_type=str))
    # The rarest piece is left out, so that `<unk>` is a target.
    entries = [f"{piece} {count if dictionary_kind == 'joined' else 1}\n" for piece, count in counts.most_common()[:-1]]
    (root / "dict.txt").write_text("".join(entries), encoding="utf-8")
    dictionary = Dictionary.load(str(root / "dict.txt"))

    def binarise(prefix, lines):
        builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(dictionary))
        for line in lines:
            builder.add_item(dictionary.encode_line(" ".join(model.encode(line, out_type=str)), add_if_not_exist=False))
        builder.finalize(f"{prefix}.idx")

    for shard in ("", "2"):
        pairs, plain = root / f"pairs{shard}", root / f"text{shard}"
        for path in (*(pairs / f"dict.{language}.txt" for language in _LETTERS), plain / "dict.txt"):
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(entries), encoding="utf-8")
        for (split, target), size in _SIZES.items():
            for language in ("en", target):
                binarise(pairs / f"{split}.en-{target}.{language}", [sentence(language) for _ in range(size)])
            if target == "de":  # every fifth line is empty, and so ends a document
                binarise(plain / split, [sentence("de") if index % 5 != 3 else "" for index in range(size)])

    speech = root / "speech"
    speech.mkdir()
    (speech / "dict.txt").write_text("".join(entries) + "<lang:de> 1\n<lang:fr> 1\n", encoding="utf-8")
    tokenizer = {"bpe": "sentencepiece", "sentencepiece_model": str(root / "pieces.model")}
    config = {"vocab_filename": "dict.txt", "input_feat_per_channel": 4, "bpe_tokenizer": tokenizer}
    for name, extra in {
        "config": {"prepend_tgt_lang_tag": True},
        "appended": {"prepend_bos_and_append_tgt_lang_tag": True},
        "balanced": {"prepend_tgt_lang_tag": True, "sampling_alpha": 0.2},
        "sampling": {"bpe_tokenizer": tokenizer | {"sentencepiece_enable_sampling": True, "sentencepiece_alpha": 0.1}},
    }.items():
        (speech / f"{name}.yaml").write_text(yaml.safe_dump(config | extra))
    for frames in range(8, 16):
        np.save(speech / f"{frames}.npy", np.random.default_rng(frames).normal(size=(frames, 4)).astype(np.float32))
    for (split, target), size in _SIZES.items():
        lengths = [generator.randrange(8, 16) for _ in range(size)]
        rows = [f"{row}\t{speech}/{n}.npy\t{n}\t{sentence(target)}\t{target}\n" for row, n in enumerate(lengths)]
        (speech / f"{split}_{target}.tsv").write_text("id\taudio\tn_frames\ttgt_text\ttgt_lang\n" + "".join(rows))
    return root


def data_of(root, name, shards=False):
    folder = root / TASKS[name].folder
    return f"{folder}:{folder}2" if shards else str(folder)


def flags_of(name):
    """With no name, a model alone."""
    if name is None:
        return TASKS["masked_lm"].model_flags.split()
    return f"{TASKS[name].task_flags} {TASKS[name].model_flags}".split()


def configure(data, name, *flags, criterion=CRITERION):
    """What `fairseq-train` makes of these flags."""
    arguments = [str(argument) for argument in (data, *flags_of(name), *COMMON, "--criterion", criterion, *flags)]
    level = logging.root.level
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), arguments))
    logging.root.setLevel(level)
    return cfg


def weighting_of(cfg, task=None):
    """The weights of the criterion that this config makes."""
    is_classifier = cfg.task._name == "sentence_prediction"
    return Weighting(cfg.criterion, task or tasks.setup_task(cfg.task), labels=is_classifier)


def set_up(cfg):
    """The task and the model, seeded as in `fairseq-train`."""
    np.random.seed(cfg.common.seed)
    torch.manual_seed(cfg.common.seed)
    task = tasks.setup_task(cfg.task)
    return task, task.build_model(cfg.model)


def batches(task, model, split, epoch=1, size=6):
    """One epoch, as the trainer loads and collates it."""
    if split not in task.datasets or task.has_sharded_data(split):
        task.load_dataset(split, epoch=epoch, combine=split.startswith("train"))
    iterator = task.get_batch_iterator(
        task.dataset(split),
        max_tokens=64 * size,
        max_sentences=size,
        max_positions=utils.resolve_max_positions(task.max_positions(), model.max_positions()),
        ignore_invalid_inputs=True,
        epoch=epoch,
        disable_iterator_cache=True,
    )
    return list(iterator.next_epoch_itr(shuffle=False))


def pair_batches(batch):
    """A round robin's batch holds one for each language pair."""
    return [batch] if "target" in batch else list(batch.values())
