"""A tiny corpus and the flags of a tiny, deterministic training run."""

import random

from tests.support.commands import run

CRITERION = "label_smoothed_xent_w"
STOCK = "label_smoothed_cross_entropy"

TRANSFORMER = (
    "--arch transformer --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --decoder-embed-dim 16"
    " --encoder-ffn-embed-dim 32 --decoder-ffn-embed-dim 32 --encoder-attention-heads 2 --decoder-attention-heads 2"
    " --dropout 0"
).split()
COMMON = (
    "--cpu --seed 1 --optimizer adam --lr 0.01 --batch-size 8 --required-batch-size-multiple 1 --num-workers 0"
    " --log-format json --log-interval 1"
).split()


def write_corpus(folder, sizes=(("train", 64), ("valid", 12), ("test", 20)), seed=0):
    """Word-for-word "translations" (`s7` becomes `t7`) with Zipf frequencies, as SPLIT.src and SPLIT.tgt."""
    generator = random.Random(seed)
    words = range(40)
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in sizes:
        lines = [generator.choices(words, [1 / (1 + w) for w in words], k=generator.randint(2, 7)) for _ in range(size)]
        for language in ("src", "tgt"):
            text = "".join(" ".join(f"{language[0]}{word}" for word in line) + "\n" for line in lines)
            (folder / f"{split}.{language}").write_text(text)
    return folder


def binarise(text, destination, *flags):
    splits = [f"--{split}pref={text / split}" for split in ("train", "valid", "test")]
    run("fairseq-preprocess", "-s", "src", "-t", "tgt", *splits, "--destdir", destination, *flags)
    return destination


def train_arguments(data, save_dir, *flags, criterion=CRITERION, model=TRANSFORMER):
    """Later flags override earlier ones."""
    return [data, *model, *COMMON, "--criterion", criterion, "--save-dir", save_dir, *flags]


def train(data, save_dir, *flags, criterion=CRITERION, model=TRANSFORMER, **options):
    return run("fairseq-train", *train_arguments(data, save_dir, *flags, criterion=criterion, model=model), **options)
