"""`xentw demo`: from text to scored translations with fairseq's own commands, showing each."""

import argparse
import functools
import time
from importlib.util import find_spec
from pathlib import Path

from xentw.demo import pipeline, synthetic
from xentw.sweeps import logs

_SENTENCES_SHOWN = 3


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    started = time.monotonic()
    for package in ("fairseq_cli", "sacrebleu"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package.removesuffix("_cli"))

    if options.data:
        corpus = pipeline.Corpus.find(options.data, options.source, options.target)
        folder = _make_run_folder(options.output)
    else:
        folder = _make_run_folder(options.output)
        synthetic.write_corpus(folder / "text")
        corpus = pipeline.Corpus.find(folder / "text", synthetic.SOURCE, synthetic.TARGET)
        print(f"Generated a synthetic corpus with a long-tailed vocabulary in {folder / 'text'}")

    def step(title: str, command: pipeline.Command, log: str) -> None:
        print(f"\n{title}\n$ {pipeline.as_typed(command)}", flush=True)
        pipeline.run(command, folder / log, on_line=functools.partial(_show_progress, updates=options.updates))

    data = folder / "data-bin"
    checkpoints = folder / "checkpoints"
    best = checkpoints / "checkpoint_best.pt"
    step("[1/3] Preprocess", pipeline.preprocess_command(corpus, data), "preprocess.log")
    step("[2/3] Train with class weights", _train_command(data, checkpoints, options.updates), "train.log")
    _show_validation(folder / "train.log")
    step("[3/3] Translate", pipeline.generate_command(data, best, folder, beam=2), "generate.log")
    _show_translations(corpus.sentences("test"), pipeline.read_translations(folder), options.data)
    print(f"Took {time.monotonic() - started:.0f} s. The model, logs and all translations are in {folder}")
    return 0


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("xentw demo", description="Preprocess, train with weights, translate and score.")
    add = parser.add_argument
    add("--data", metavar="DIR", type=Path, help="tokenised text: train, dev or valid, and test (default: synthetic)")
    add("--source", metavar="LANG", help="suffix of the source files in DIR, such as en")
    add("--target", metavar="LANG", help="suffix of the target files in DIR, such as ja")
    add("--updates", metavar="N", type=int, default=600, help="training length (default: %(default)s)")
    add("--output", metavar="DIR", type=Path, default="xentw-demo", help="holds the runs (default: %(default)s)")
    options = parser.parse_args(argv)
    given = [option is not None for option in (options.data, options.source, options.target)]
    if any(given) and not all(given):
        parser.error("--data, --source and --target go together")
    if options.updates < 1:
        parser.error(f"--updates must be at least 1, not {options.updates}")
    return options


def _make_run_folder(output: Path) -> Path:
    """The first of `run-1`, `run-2`, ... that is free, so that no earlier run is resumed or overwritten."""
    output.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        folder = output / f"run-{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
        else:
            return folder


def _train_command(data: Path, checkpoints: Path, updates: int) -> pipeline.Command:
    flags = (
        "--criterion label_smoothed_xent_w --label-smoothing 0.1 --class-weight-scheme exponential"
        f" --report-frequency-bands {' '.join(pipeline.transformer_flags(width=64, layers=1))}"
        f" --dropout 0 --optimizer adam --lr 0.01 --lr-scheduler polynomial_decay --warmup-updates {updates // 8}"
        f" --total-num-update {updates} --max-update {updates} --clip-norm 1 --max-tokens 1024 --num-workers 0"
        " --distributed-world-size 1 --no-epoch-checkpoints"
        f" --log-format json --log-interval {max(1, updates // 10)}"
    )
    return ["fairseq-train", data, *flags.split(), "--save-dir", checkpoints]


def _show_progress(line: str, updates: int) -> None:
    """Pass on what xentw says, and the loss."""
    logger, message, stats = logs.parse_line(line)
    if logger.startswith("xentw"):
        print(f"  {message}", flush=True)
    elif logger == "train_inner" and "nll_loss" in stats:
        done = f"{stats['num_updates']:.0f}".rjust(len(str(updates)))
        print(f"  update {done}/{updates}  nll_loss {stats['nll_loss']:6.3f}  {stats['wall']:3.0f} s", flush=True)


def _show_validation(log: Path) -> None:
    *_, last = logs.read_records(log, "valid")
    bands = ", ".join(f"{band} {last.get(f'nll_{band}', '-')}" for band in ("rare", "middle", "frequent"))
    print(f"  validation nll_loss {last['nll_loss']} bits a token ({bands})")


def _show_translations(test: pipeline.Sentences, translations: list[str], data: Path | None) -> None:
    score = pipeline.bleu(translations, test.targets)
    shown = test.sources[:_SENTENCES_SHOWN]
    for source, reference, translation in zip(shown, test.targets, translations, strict=False):
        print(f"\n  source       {source}\n  reference    {reference}\n  translation  {translation}")
    print(f"\nBLEU {score:.1f} on the {len(test.targets)} test sentences of {data or 'a synthetic corpus'}")
