"""`xentw demo`: from text to scored translations with fairseq's own commands, showing each."""

import argparse
import itertools
import json
import time
from importlib.util import find_spec
from pathlib import Path

from xentw.cli import pipeline, synthetic

_EXAMPLES = 3
_PROGRESS_LINES = 10


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xentw demo", description="Preprocess, train a small model with class weights, translate and print BLEU."
    )
    parser.add_argument(
        "--data", metavar="DIR", type=Path, help="tokenised text: train, dev or valid, and test (default: synthetic)"
    )
    parser.add_argument("--source", metavar="LANG", help="suffix of the source files in DIR, such as en")
    parser.add_argument("--target", metavar="LANG", help="suffix of the target files in DIR, such as ja")
    parser.add_argument("--updates", metavar="N", type=int, default=600, help="training length (default: %(default)s)")
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("xentw-demo"),
        help="each run gets a new folder in this one (default: %(default)s)",
    )
    return parser


def _new_run_folder(output: Path) -> Path:
    output.mkdir(parents=True, exist_ok=True)
    folder = next(path for number in itertools.count(1) if not (path := output / f"run-{number}").exists())
    folder.mkdir()
    return folder


def _train_command(data: Path, checkpoints: Path, updates: int) -> pipeline.Command:
    criterion = "--criterion label_smoothed_xent_w --label-smoothing 0.1 --class-weight-scheme exponential"
    training = (
        f"--dropout 0 --optimizer adam --lr 0.01 --lr-scheduler polynomial_decay --warmup-updates {updates // 8}"
        f" --total-num-update {updates} --max-update {updates} --clip-norm 1 --max-tokens 1024 --num-workers 0"
        " --distributed-world-size 1 --no-epoch-checkpoints --best-checkpoint-metric nll_loss"
        f" --log-format json --log-interval {max(1, updates // _PROGRESS_LINES)}"
    )
    model = pipeline.transformer_flags(width=64, layers=1)
    flags = [*criterion.split(), "--report-frequency-bands", *model, *training.split()]
    return ["fairseq-train", data, *flags, "--save-dir", checkpoints]


class _Progress:
    """Prints the few lines of fairseq-train's output that tell how it is going."""

    def __init__(self, updates: int) -> None:
        self.updates = updates
        self.last_validation: dict[str, str] = {}

    def __call__(self, line: str) -> None:
        *header, message = line.rstrip().split(" | ", maxsplit=3)
        logger = header[2] if len(header) == 3 else ""
        if logger.startswith("xentw"):
            print(f"  {message}", flush=True)
        elif logger == "valid":
            self.last_validation = json.loads(message)
        elif logger == "train_inner":
            stats = json.loads(message)
            done = f"{stats['num_updates']:>{len(str(self.updates))}}/{self.updates}"
            print(f"  update {done}  nll_loss {float(stats['nll_loss']):6.3f}  {stats['wall']:>3} s", flush=True)

    def print_validation(self) -> None:
        stats = self.last_validation
        bands = ", ".join(f"{band} {stats.get(f'valid_nll_{band}', '-')}" for band in ("rare", "middle", "frequent"))
        print(f"  validation nll_loss {stats.get('valid_nll_loss', '-')} bits a token ({bands})")


def _announce(step: str, command: pipeline.Command) -> pipeline.Command:
    print(f"\n{step}\n$ {pipeline.as_typed(command)}", flush=True)
    return command


def _print_results(corpus: pipeline.Corpus, translations: list[str], description: str) -> None:
    sources = pipeline.read_sentences(corpus.path("test", corpus.source))
    references = pipeline.read_sentences(corpus.path("test", corpus.target))
    score = pipeline.bleu(translations, references)
    for source, reference, translation in itertools.islice(
        zip(sources, references, translations, strict=True), _EXAMPLES
    ):
        print(f"\n  source       {source}\n  reference    {reference}\n  translation  {translation}")
    print(f"\nBLEU {score:.1f} on the {len(references)} test sentences of {description}")


def main(argv: list[str]) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    if len({option is None for option in (options.data, options.source, options.target)}) > 1:
        parser.error("--data, --source and --target go together")
    if options.updates < 1:
        parser.error(f"--updates must be at least 1, not {options.updates}")
    for package in ("fairseq_cli", "sacrebleu"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package.removesuffix("_cli"))

    started = time.monotonic()
    corpus = options.data and pipeline.Corpus.find(options.data, options.source, options.target)
    folder = _new_run_folder(options.output)
    description = str(options.data or "a synthetic corpus")
    if corpus is None:
        synthetic.write_corpus(folder / "text")
        corpus = pipeline.Corpus.find(folder / "text", synthetic.SOURCE, synthetic.TARGET)
        print(f"Generated a synthetic corpus with a long-tailed vocabulary in {folder / 'text'}")

    data, checkpoints = folder / "data-bin", folder / "checkpoints"
    pipeline.run(_announce("[1/3] Preprocess", pipeline.preprocess_command(corpus, data)), folder / "preprocess.log")
    progress = _Progress(options.updates)
    train = _train_command(data, checkpoints, options.updates)
    pipeline.run(_announce("[2/3] Train with class weights", train), folder / "train.log", on_line=progress)
    progress.print_validation()
    generate = pipeline.generate_command(data, checkpoints / "checkpoint_best.pt", folder, beam=2)
    pipeline.run(_announce("[3/3] Translate", generate), folder / "generate.log")
    _print_results(corpus, pipeline.read_translations(folder), description)
    print(f"Took {time.monotonic() - started:.0f} s. The model, logs and all translations are in {folder}")
    return 0
