"""Class weights in words, for the start-up log and for `xentw weights`."""

import re
from collections.abc import Sequence

from xentw.weights.vocabulary import Vocabulary, printable

_TAG = re.compile(r"__.+__|\[.+\]|<lang:.+>")  # of the multilingual tasks, of mBART and of speech
_SHOWN = 10
_MOST_TAGS = 200


def summarise(vocabulary: Vocabulary, weights: Sequence[float]) -> list[str]:
    """Lines with the range and mean, the extremes, and the weights of special symbols, tags or labels.

    >>> print(*summarise(Vocabulary(["ham", "spam"], counts=[4, 1]), [0.625, 2.5]), sep="\\n")
    5 targets in 2 of 2 classes; the mean target weighs 1, and they range from 0.625 to 2.5
    labels: ham 0.625 (n=4), spam 2.5 (n=1)
    """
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
    least, most = weights[ranked[-1]], weights[ranked[0]]
    lines = [f"{overview} weighs {mean:.3g}, and they range from {least:.4g} to {most:.4g}"]

    def entry(index: int) -> str:
        count = f" (n={round(counts[index], 1):.12g})" if targets else ""
        return f"{printable(tokens[index])} {weights[index]:.4g}{count}"

    groups = {"labels": classes}
    if vocabulary.pad is not None:
        tags = [index for index in classes if _TAG.fullmatch(tokens[index])]
        tags.sort(key=lambda index: -counts[index])
        groups = {
            "heaviest": ranked[:_SHOWN],
            "lightest": ranked[::-1][:_SHOWN],
            "special": [index for index in sorted(vocabulary.reserved) if tokens[index] in ("</s>", "<unk>")],
            "tags": tags[:_MOST_TAGS],
        }
    for title, indices in groups.items():
        if indices:
            lines.append(f"{title}: {', '.join(map(entry, indices))}")
    return lines
