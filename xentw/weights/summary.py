"""Class weights in words, for the start-up log and for `xentw weights`."""

import re
from collections.abc import Sequence

from xentw.weights.vocabulary import Vocabulary

_TAG = re.compile(r"__.+__|\[.+\]|<lang:.+>")  # of the multilingual tasks, of mBART and of speech
_SHOWN = 10
_MOST_TAGS = 200


def summarise(vocabulary: Vocabulary, weights: Sequence[float]) -> list[str]:
    """Lines with the range and mean, the extremes, and the weights of special symbols, tags or labels."""
    tokens, counts = vocabulary.tokens, vocabulary.counts
    classes = [index for index in range(len(vocabulary)) if index != vocabulary.pad]
    targets = [index for index in classes if counts[index]]
    if targets:
        total = sum(counts[index] for index in targets)
        mean = sum(counts[index] * weights[index] for index in targets) / total
        overview = f"{total:,.0f} targets in {len(targets):,} of {len(tokens):,} classes; the mean target"
    else:
        mean = sum(weights[index] for index in classes) / len(classes)
        overview = f"{len(tokens):,} classes; the mean class"
    ranked = sorted(targets or classes, key=lambda index: (-weights[index], counts[index]))
    lines = [f"{overview} weighs {mean:.3g}, and they range from {weights[ranked[-1]]:.4g} to {weights[ranked[0]]:.4g}"]

    groups = {"labels": classes}
    if vocabulary.pad is not None:
        tags = sorted((index for index in classes if _TAG.fullmatch(tokens[index])), key=lambda index: -counts[index])
        groups = {
            "heaviest": ranked[:_SHOWN],
            "lightest": ranked[::-1][:_SHOWN],
            "special": [index for index in sorted(vocabulary.reserved) if tokens[index] in ("</s>", "<unk>")],
            "tags": tags[:_MOST_TAGS],
        }
    for title, indices in groups.items():
        entries = (
            # A token may hold control codes, which a terminal would obey.
            f"{tokens[index] if tokens[index].isprintable() else ascii(tokens[index])} {weights[index]:.4g}"
            + (f" (n={round(counts[index], 1):.12g})" if targets else "")
            for index in indices
        )
        lines += [f"{title}: {', '.join(entries)}"] if indices else []
    return lines
