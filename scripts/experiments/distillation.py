"""Measure whether a second distribution helps: train one small model plainly, with a teacher, and with R-Drop.

Finished runs are kept, so the same command picks up where an interrupted one stopped.
"""

import argparse
import hashlib
import json
import resource
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from experimenting import claim_output, make_parser, markdown, positive, run_script, unfinished
from sacrebleu.metrics import BLEU, CHRF

from xentw.cli import pipeline
from xentw.sweeps import logs

RUNS = ("teacher", "plain", "distillation", "rdrop")
METRICS = {"BLEU": BLEU(tokenize="none", force=True), "chrF": CHRF()}
RESAMPLES = 1000
TRAINING = """
    --label-smoothing 0.1 --max-tokens 1024 --required-batch-size-multiple 1 --optimizer adam --adam-betas (0.9,0.98)
    --clip-norm 1 --lr-scheduler polynomial_decay --no-epoch-checkpoints --log-format json --num-workers 0 --cpu
""".split()


def training_flags(run: str, options: argparse.Namespace) -> list[str | Path]:
    """The three students differ in their criterion alone."""
    if run == "teacher":
        width, updates, flags = options.teacher_width, options.teacher_updates, "--lr 0.004 --dropout 0"
    else:
        width, updates, flags = options.width, options.updates, "--lr 0.008 --dropout 0.1"
    flags += f" --max-update {updates} --total-num-update {updates} --warmup-updates {updates // 10}"
    flags += " --criterion label_smoothed_xent_w" + ("" if run in ("teacher", "plain") else f"_with_{run}")
    teacher = ["--teacher", options.output / "teacher" / "checkpoint_last.pt"] if run == "distillation" else []
    return [*TRAINING, *pipeline.transformer_flags(width, layers=1), *flags.split(), *teacher]


def cpu_seconds(command: pipeline.Command, log: Path) -> float:
    """Run a command on one thread. Unlike the clock's time, this leaves out its waiting for a busy machine."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    pipeline.run(command, log, threads=1)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def train_and_translate(run: str, data: Path, options: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """What training measured, and the translations of the test set."""
    folder = options.output / run
    trained, translated = folder / "trained.json", folder / "translated"
    if not trained.exists():
        shutil.rmtree(folder, ignore_errors=True)  # the time of a resumed run would cover only its end
        folder.mkdir()
        log = folder / "train.log"
        seconds = cpu_seconds(["fairseq-train", data, *training_flags(run, options), "--save-dir", folder], log)
        nll_loss = logs.read_records(log, "valid")[-1]["nll_loss"]
        trained.write_text(json.dumps({"cpu_seconds": seconds, "valid_nll_loss": nll_loss}))
        print(f"Trained {run} in {seconds:.0f} CPU seconds", flush=True)
    if not translated.exists():
        command = pipeline.generate_command(data, folder / "checkpoint_last.pt", folder, beam=2)
        pipeline.run(command, folder / "generate.log", threads=1)
        translated.touch()
    return json.loads(trained.read_text()), pipeline.read_translations(folder)


def paired_bootstrap(metric: Any, translations: list[str], baseline: list[str], references: list[str]) -> list[float]:
    """The 95% interval of the gain over `baseline`, when both are scored on the same resampled sentences."""
    counts = [np.array(metric._extract_corpus_statistics(side, [references])) for side in (translations, baseline)]
    gains = []
    for drawn in np.random.default_rng(1).integers(len(references), size=(RESAMPLES, len(references))):
        ours, theirs = (metric._compute_score_from_stats(side[drawn].sum(axis=0).tolist()).score for side in counts)
        gains.append(ours - theirs)
    return np.percentile(gains, [2.5, 97.5]).tolist()


def markdown_table(results: dict[str, dict[str, Any]]) -> str:
    def gain(result: dict[str, Any], name: str) -> str:
        if (interval := result.get(f"{name}_gain_interval")) is None:
            return ""
        return f"{result[name] - results['plain'][name]:+.1f} ({interval[0]:+.1f} to {interval[1]:+.1f})"

    rows = []
    for run, result in results.items():
        scores = [cell for name in METRICS for cell in (f"{result[name]:.1f}", gain(result, name))]
        rows.append([run, *scores, f"{result['valid_nll_loss']:.2f}", f"{result['cpu_seconds']:.0f}"])
    return markdown(["run", "BLEU", "gain", "chrF", "gain", "dev `nll_loss`", "CPU seconds"], rows)


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "xentw-distillation")
    parser.add_argument("--least-count", type=positive, default=15, help="rarer words become <unk>")
    parser.add_argument("--teacher-width", type=positive, default=128, help="a multiple of 4")
    parser.add_argument("--teacher-updates", type=positive, default=1800, help="of 1,024 tokens")
    parser.add_argument("--width", type=positive, default=48, help="of each student; a multiple of 4")
    parser.add_argument("--updates", type=positive, default=1200, help="of each student")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    corpus = pipeline.Corpus.find(options.data, options.source, options.target)
    text = {split: corpus.sentences(split) for split in corpus.prefixes}
    settings = {name: value for name, value in vars(options).items() if not isinstance(value, Path)}
    claim_output(options.output, {**settings, "text": hashlib.sha256(json.dumps(text).encode()).hexdigest()})
    data = options.output / "data-bin"
    if not data.exists():
        thresholds = ["--thresholdsrc", options.least_count, "--thresholdtgt", options.least_count]
        with unfinished(data) as draft:
            pipeline.run([*pipeline.preprocess_command(corpus, draft), *thresholds], options.output / "preprocess.log")

    _, references = text["test"]
    results: dict[str, dict[str, Any]] = {}
    translations: dict[str, list[str]] = {}
    for run in RUNS:
        results[run], translations[run] = train_and_translate(run, data, options)
        for name, metric in METRICS.items():
            results[run][name] = metric.corpus_score(translations[run], [references]).score
            if run not in ("teacher", "plain"):
                interval = paired_bootstrap(metric, translations[run], translations["plain"], references)
                results[run][f"{name}_gain_interval"] = interval
    (options.output / "results.json").write_text(json.dumps(results, indent=1))
    print(f"\n{markdown_table(results)}\nWrote {options.output / 'results.json'}")


if __name__ == "__main__":
    run_script(main)
