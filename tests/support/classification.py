"""A two-class data set in which one class is rare, and the flags of a tiny classifier."""

import random

from tests.support.commands import run

CLASSIFIER = [
    *("--task", "sentence_prediction", "--num-classes", "2", "--max-positions", "16", "--arch", "roberta"),
    *("--encoder-layers=1", "--encoder-embed-dim=16", "--encoder-ffn-embed-dim=16", "--encoder-attention-heads=2"),
    *("--dropout=0", "--attention-dropout=0"),
]


def write_classification(folder, labels=("ham", "spam"), sizes=(("train", 400), ("valid", 200))):
    """Binarised data with 5% `spam`, and `labels` as the order of the classes.

    Every `spam` starts with the word `offer`, but so do three times as many `ham`. The likeliest label is therefore
    always `ham`, and only a weighted loss has a reason to find any `spam`.
    """
    generator = random.Random(0)
    text = folder / "text"
    text.mkdir(parents=True)
    for split, size in sizes:
        rows = [("offer", "spam"), *[("offer", "ham")] * 3, *[("hello", "ham")] * 16] * (size // 20)
        generator.shuffle(rows)
        (text / f"{split}.input0").write_text("".join(f"{word} w{generator.randrange(2)}\n" for word, _ in rows))
        (text / f"{split}.label").write_text("".join(f"{label}\n" for _, label in rows))
    (text / "labels").write_text("".join(f"{label} 1\n" for label in labels))
    for part, flags in (("input0", []), ("label", ["--srcdict", text / "labels"])):
        splits = [f"--{split}pref={text / split}.{part}" for split, _ in sizes]
        run("fairseq-preprocess", "--only-source", *splits, "--destdir", folder / part, *flags)
    return folder
