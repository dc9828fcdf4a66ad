"""Train small translation models from scratch, on one thread each, and score them."""

import argparse
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from experimenting import Scores, claim_output, digest, make_parser, measured_once, positive, unfinished

from xentw import files
from xentw.demo import pipeline
from xentw.sweeps import logs

# Where the data lies and how many runs there are changes no run.
_FREE_OPTIONS = ("data", "output", "seeds", "jobs", "samples")
_TRAINING = """
    --label-smoothing 0.1 --report-frequency-bands --optimizer adam --adam-betas (0.9,0.98) --clip-norm 1
    --required-batch-size-multiple 1 --no-epoch-checkpoints --log-format json --num-workers 0 --cpu
""".split()


def translation_parser(description: str, output: str) -> argparse.ArgumentParser:
    """The options that `Experiment` reads. Set the defaults of the sizes with `set_defaults`."""
    parser = make_parser(description, output)
    parser.add_argument("--seeds", type=positive, default=3, help="runs of each kind")
    parser.add_argument("--jobs", type=positive, default=2, help="one-thread runs at a time")
    parser.add_argument("--pairs", type=positive, help="train on the first so many pairs, not on all")
    parser.add_argument("--least-count", type=positive, help="rarer words become <unk>")
    parser.add_argument("--width", type=positive, help="of the model; a multiple of 4")
    parser.add_argument("--layers", type=positive, help="of the encoder, and of the decoder")
    parser.add_argument("--dropout", type=float, help="of the model")
    parser.add_argument("--lr", type=float, help="the highest learning rate")
    parser.add_argument("--max-tokens", type=positive, default=2048, help="the size of a batch")
    parser.add_argument("--beam", type=positive, default=4, help="for translating the test set")
    return parser


class Experiment:
    """A folder with the binarised data, and a folder in it for each run."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.output: Path = options.output
        self.data = self.output / "data-bin"
        corpus = pipeline.Corpus.find(options.data, options.source, options.target)
        self.references = corpus.sentences("test").targets

        settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS}
        claim_output(self.output, settings | {"text": digest([corpus.sentences(split) for split in corpus.prefixes])})
        if not self.data.exists():
            with unfinished(self.data) as draft:
                self._binarise(corpus, draft)

    def _binarise(self, corpus: pipeline.Corpus, destination: Path) -> None:
        shortened = pipeline.Corpus(corpus.prefixes | {"train": self.output / "train"}, corpus.source, corpus.target)
        for language in (corpus.source, corpus.target):
            sentences = pipeline.read_sentences(corpus.path("train", language))[: self.options.pairs]
            files.write_text(shortened.path("train", language), "".join(f"{sentence}\n" for sentence in sentences))
        thresholds = ["--thresholdsrc", self.options.least_count, "--thresholdtgt", self.options.least_count]
        command = [*pipeline.preprocess_command(shortened, destination), *thresholds]
        pipeline.run(command, self.output / "preprocess.log")

    def checkpoint(self, name: str) -> Path:
        """The model of the run `name` that has the lowest dev `nll_loss`."""
        return self.output / name / "checkpoint_best.pt"

    def run(self, name: str, flags: pipeline.Command) -> Scores:
        """Train with those further flags, and translate the test set. Neither is done twice."""
        folder = self.output / name
        trained = measured_once(folder / "trained.json", lambda: self._train(folder, flags))
        return trained | measured_once(folder / "translated.json", lambda: self._translate(name))

    def _train(self, folder: Path, flags: pipeline.Command) -> Scores:
        shutil.rmtree(folder, ignore_errors=True)  # The time of a resumed run would cover only its end.
        folder.mkdir()
        log = folder / "train.log"
        sizes = ["--max-tokens", self.options.max_tokens, "--save-dir", folder]
        pipeline.run(["fairseq-train", self.data, *_TRAINING, *sizes, *flags], log, threads=1)

        validations = logs.read_records(log, "valid")
        best = min(validations, key=lambda validation: validation["nll_loss"])
        # fairseq's own clock leaves out the start-up, and counts validating and saving.
        (seconds,) = re.findall(r"done training in ([\d.]+) seconds", log.read_text(encoding="utf-8"))
        return {
            "nll_loss": best["nll_loss"],
            "nll_rare": best["nll_rare"],
            "best_epoch": best["epoch"],
            "epochs": len(validations),
            "seconds": float(seconds),
        }

    def _translate(self, name: str) -> Scores:
        folder = self.output / name
        command = pipeline.generate_command(self.data, self.checkpoint(name), folder, self.options.beam)
        pipeline.run([*command, "--cpu"], folder / "generate.log", threads=1)
        return {"bleu": pipeline.bleu(pipeline.read_translations(folder), self.references)}


@contextmanager
def lanes(jobs: int) -> Iterator[Callable]:
    """A function that queues a call, and returns its future. After an error or Ctrl-C, no further call starts."""
    pool = ThreadPoolExecutor(jobs)
    try:
        yield pool.submit
    finally:
        pool.shutdown(cancel_futures=True)
