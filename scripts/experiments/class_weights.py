"""Measure whether class weights help: train a base model, then continue it with no weights and with each scheme.

Finished steps are kept, so the same command picks up where an interrupted run stopped.
"""

import argparse
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from experimenting import (
    Scores,
    claim_output,
    digest,
    make_parser,
    markdown,
    mean_and_spread,
    positive,
    run_script,
    unfinished,
    write_results,
)
from matplotlib.figure import Figure
from sacrebleu.metrics import CHRF
from translating import lanes

from xentw.demo import pipeline
from xentw.sweeps import chart

UNWEIGHTED = "none"
SCHEMES = ("exponential", "chi_square", "effective_number", "inverse_sqrt", "inverse")
RARE_COUNT = 20
MEASURES = ("BLEU", "chrF", "rare-word recall", "rare-word precision")
TRAINING = [
    *pipeline.transformer_flags(width=128, layers=2),
    *["--dropout", "0.1", "--label-smoothing", "0.1", "--max-tokens", "1024", "--required-batch-size-multiple", "1"],
    *["--optimizer", "adam", "--adam-betas", "(0.9, 0.98)", "--clip-norm", "1", "--num-workers", "0"],
    *["--no-epoch-checkpoints", "--log-format", "json", "--log-interval", "50"],
]


class RareWordScores(NamedTuple):
    recall: float
    precision: float


def rare_word_scores(translations: list[str], references: list[str], rare_words: set[str]) -> RareWordScores:
    """Recall and precision in percent. Within a sentence, a word matches as often as both sides hold it."""
    matched = wanted = produced = 0
    for translation, reference in zip(translations, references, strict=True):
        in_translation = Counter(word for word in translation.split() if word in rare_words)
        in_reference = Counter(word for word in reference.split() if word in rare_words)
        matched += (in_translation & in_reference).total()
        wanted += in_reference.total()
        produced += in_translation.total()
    return RareWordScores(recall=100 * matched / max(wanted, 1), precision=100 * matched / max(produced, 1))


class Experiment:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.output: Path = options.output
        self.data = self.output / "data-bin"
        self.corpus = pipeline.Corpus.find(options.data, options.source, options.target)
        self.references = pipeline.read_sentences(self.corpus.path("test", options.target))
        training_targets = pipeline.read_sentences(self.corpus.path("train", options.target))
        counts = Counter(word for sentence in training_targets for word in sentence.split())
        self.rare_words = {word for word, count in counts.items() if count <= RARE_COUNT}

    def prepare(self) -> None:
        text = [self.corpus.sentences(split) for split in self.corpus.prefixes]
        settings = {name: getattr(self.options, name) for name in ("source", "target", "base_updates", "updates")}
        claim_output(self.output, settings | {"text": digest(text)})
        if not self.data.exists():
            with unfinished(self.data) as draft:
                pipeline.run(pipeline.preprocess_command(self.corpus, draft), self.output / "preprocess.log")

    def base(self) -> Scores:
        """The model that a user already has: trained with fairseq's own criterion."""
        flags = "--criterion label_smoothed_cross_entropy --lr 0.003 --lr-scheduler inverse_sqrt --warmup-updates 400"
        return self._measure("base", flags.split(), self.options.base_updates, threads=self.options.jobs)

    def continuation(self, scheme: str, seed: int) -> Scores:
        updates = self.options.updates
        flags = f"--criterion label_smoothed_xent_w --seed {seed} --lr 0.001"
        flags += f" --lr-scheduler polynomial_decay --warmup-updates {updates // 10} --total-num-update {updates}"
        if scheme != UNWEIGHTED:
            flags += f" --class-weight-scheme {scheme}"
        start = ["--finetune-from-model", str(self.output / "base" / "checkpoint_last.pt")]
        return self._measure(f"{scheme}-{seed}", [*flags.split(), *start], updates, threads=1)

    def _measure(self, name: str, flags: list[str], updates: int, threads: int) -> Scores:
        folder = self.output / name
        folder.mkdir(exist_ok=True)
        train = ["fairseq-train", self.data, *TRAINING, *flags, "--max-update", updates, "--save-dir", folder]
        generate = pipeline.generate_command(self.data, folder / "checkpoint_last.pt", folder, beam=4)
        for step, command in (("train", train), ("generate", generate)):
            done = folder / f"{step}.done"
            if not done.exists():
                started = time.monotonic()
                pipeline.run(command, folder / f"{step}.log", threads=threads)
                done.touch()
                print(f"{name}: {step} took {time.monotonic() - started:.0f} s", flush=True)
        translations = pipeline.read_translations(folder)
        rare = rare_word_scores(translations, self.references, self.rare_words)
        return {
            "BLEU": pipeline.bleu(translations, self.references),
            "chrF": CHRF().corpus_score(translations, [self.references]).score,
            "rare-word recall": rare.recall,
            "rare-word precision": rare.precision,
        }


def markdown_table(results: dict[str, list[Scores]]) -> str:
    rows = [
        [name, *(mean_and_spread([run[measure] for run in runs]) for measure in MEASURES)]
        for name, runs in results.items()
    ]
    return markdown(["weights", *MEASURES], rows)


def plot(results: dict[str, list[Scores]]) -> Figure:
    """A panel for each measure, a row for each scheme, and a dot for each seed."""
    figure = Figure(figsize=(3 * len(MEASURES), 1.2 + 0.35 * len(results)), layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(MEASURES), sharey=True), MEASURES, strict=True):
        for name, runs in results.items():
            axes.plot([run[measure] for run in runs], [name] * len(runs), "o", color=chart.COLOURS[0], alpha=0.6)
        axes.axvline(statistics.mean(run[measure] for run in results[UNWEIGHTED]), color=chart.GREY, linestyle="--")
        axes.set_title(f"{measure} (%)" if measure.startswith("rare") else measure)
        axes.set_ylim(len(results) - 0.5, -0.5)
        axes.grid(axis="y", alpha=0.3)
    figure.supxlabel("One dot a seed. Dashed: the mean of the runs continued with no weights.", size="small")
    return figure


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "xentw-experiment")
    parser.add_argument("--jobs", type=positive, default=2, help="one-thread continuations at a time")
    parser.add_argument("--base-updates", type=positive, default=2500, help="updates of the base model")
    parser.add_argument("--updates", type=positive, default=200, help="updates of each continuation")
    parser.add_argument("--seeds", type=positive, default=3, help="continuations of each scheme")
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES, help="schemes to try beside none")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    experiment = Experiment(options)
    experiment.prepare()
    results = {"base model": [experiment.base()]}
    pending = {scheme: [] for scheme in (UNWEIGHTED, *options.schemes)}
    with lanes(options.jobs) as queue:
        for seed in range(1, options.seeds + 1):  # Seed by seed, so that an interrupted run has covered every scheme.
            for scheme, runs in pending.items():
                runs.append(queue(experiment.continuation, scheme, seed))
        results |= {scheme: [run.result() for run in runs] for scheme, runs in pending.items()}

    rare_tokens = sum(word in experiment.rare_words for line in experiment.references for word in line.split())
    remark = f"Rare: seen 1 to {RARE_COUNT} times in training. The test references hold {rare_tokens}."
    write_results(options.output, results, f"{markdown_table(results)}\n{remark}\n")
    chart.save_figure(plot(results), options.output / "results.png")
    print("and a chart, results.png")


if __name__ == "__main__":
    run_script(main)
