"""`xentw demo`: from text to scored translations with fairseq's own commands, showing each."""

import argparse
import itertools
import time
from importlib.util import find_spec
from pathlib import Path

from xentw.cli import pipeline, synthetic
from xentw.sweeps import logs


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("xentw demo", description="Preprocess, train with weights, translate and score.")
    add = parser.add_argument
    add("--data", metavar="DIR", type=Path, help="tokenised text: train, dev or valid, and test (default: synthetic)")
    add("--source", metavar="LANG", help="suffix of the source files in DIR, such as en")
    add("--target", metavar="LANG", help="suffix of the target files in DIR, such as ja")
    add("--updates", metavar="N", type=int, default=600, help="training length (default: %(default)s)")
    add("--output", metavar="DIR", type=Path, default="xentw-demo", help="holds the runs (default: %(default)s)")
    options = parser.parse_args(argv)
    if len({option is None for option in (options.data, options.source, options.target)}) > 1:
        parser.error("--data, --source and --target go together")
    if options.updates < 1:
        parser.error(f"--updates must be at least 1, not {options.updates}")
    return options


def _train_command(data: Path, checkpoints: Path, updates: int) -> pipeline.Command:
    flags = (
        "--criterion label_smoothed_xent_w --label-smoothing 0.1 --class-weight-scheme exponential"
        f" --report-frequency-bands {' '.join(pipeline.transformer_flags(width=64, layers=1))}"
        f" --dropout 0 --optimizer adam --lr 0.01 --lr-scheduler polynomial_decay --warmup-updates {updates // 8}"
        f" --total-num-update {updates} --max-update {updates} --clip-norm 1 --max-tokens 1024 --num-workers 0"
        " --distributed-world-size 1 --no-epoch-checkpoints --best-checkpoint-metric nll_loss"
        f" --log-format json --log-interval {max(1, updates // 10)}"
    )
    return ["fairseq-train", data, *flags.split(), "--save-dir", checkpoints]


def main(argv: list[str]) -> int:
    options, started = _parse_options(argv), time.monotonic()
    for package in ("fairseq_cli", "sacrebleu"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package.removesuffix("_cli"))
    corpus = options.data and pipeline.Corpus.find(options.data, options.source, options.target)
    folder = next(path for number in itertools.count(1) if not (path := options.output / f"run-{number}").exists())
    folder.mkdir(parents=True)
    if corpus is None:
        synthetic.write_corpus(folder / "text")
        corpus = pipeline.Corpus.find(folder / "text", synthetic.SOURCE, synthetic.TARGET)
        print(f"Generated a synthetic corpus with a long-tailed vocabulary in {folder / 'text'}")

    def show_progress(line: str) -> None:
        logger, message, stats = logs.parse_line(line)
        if logger.startswith("xentw"):
            print(f"  {message}", flush=True)
        elif logger == "train_inner" and "nll_loss" in stats:
            done = f"{stats['num_updates']:{len(str(options.updates))}.0f}/{options.updates}"
            print(f"  update {done}  nll_loss {stats['nll_loss']:6.3f}  {stats['wall']:3.0f} s", flush=True)

    def step(title: str, command: pipeline.Command, log: str) -> None:
        print(f"\n{title}\n$ {pipeline.as_typed(command)}", flush=True)
        pipeline.run(command, folder / log, on_line=show_progress)

    data, saved = folder / "data-bin", folder / "checkpoints"
    step("[1/3] Preprocess", pipeline.preprocess_command(corpus, data), "preprocess.log")
    step("[2/3] Train with class weights", _train_command(data, saved, options.updates), "train.log")
    last = logs.read_records(folder / "train.log", "valid")[-1]
    bands = ", ".join(f"{band} {last.get(f'nll_{band}', '-')}" for band in ("rare", "middle", "frequent"))
    print(f"  validation nll_loss {last['nll_loss']} bits a token ({bands})")
    step("[3/3] Translate", pipeline.generate_command(data, saved / "checkpoint_best.pt", folder, 2), "generate.log")

    sources, references = corpus.sentences("test")
    translations = pipeline.read_translations(folder)
    score = pipeline.bleu(translations, references)
    for source, reference, translation in zip(sources[:3], references, translations, strict=False):
        print(f"\n  source       {source}\n  reference    {reference}\n  translation  {translation}")
    print(f"\nBLEU {score:.1f} on the {len(references)} test sentences of {options.data or 'a synthetic corpus'}")
    print(f"Took {time.monotonic() - started:.0f} s. The model, logs and all translations are in {folder}")
    return 0
