"""Measure whether a second distribution helps: train a small model plainly, with a teacher, and with R-Drop.

The teacher is a larger model of the same data, used live and saved. Every run goes on until its dev nll_loss stops
falling. Finished runs are kept, so the same command picks up where an interrupted one stopped.
"""

import argparse
import shutil
import time
from concurrent.futures import Future
from pathlib import Path

from experimenting import Scores, markdown, mean_and_spread, measured_once, positive, run_script, write_results
from translating import Experiment, lanes, translation_parser

from xentw.demo import pipeline

TEACHER, PLAIN, LIVE, SAVED, RDROP = "teacher", "plain", "live teacher", "saved teacher", "R-Drop"


def schedule(options: argparse.Namespace) -> list[str]:
    flags = f"--lr-scheduler inverse_sqrt --warmup-updates {options.warmup_updates}"
    return f"{flags} --patience {options.patience} --max-epoch {options.max_epoch}".split()


def saved_teacher(experiment: Experiment) -> Path:
    return experiment.output / "saved-teacher"


def train_and_save_teacher(experiment: Experiment) -> Scores:
    options = experiment.options
    model = pipeline.transformer_flags(options.teacher_width, options.teacher_layers)
    flags = f"--criterion label_smoothed_xent_w --dropout {options.teacher_dropout} --lr {options.teacher_lr}"
    scores = experiment.run(TEACHER, [*model, *schedule(options), *flags.split()])

    def save() -> Scores:
        folder = saved_teacher(experiment)
        shutil.rmtree(folder, ignore_errors=True)  # so that the time is that of all the work
        command = ["xentw", "teach", experiment.data, "--teacher", experiment.checkpoint(TEACHER), "--cpu"]
        started = time.monotonic()
        pipeline.run([*command, "--top-k", options.top_k, "-o", folder], experiment.output / "teach.log", threads=1)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        return {"saving_seconds": time.monotonic() - started, "saved_megabytes": size / 1e6}

    return scores | measured_once(experiment.output / TEACHER / "saved.json", save)


def train_student(experiment: Experiment, kind: str, seed: int, teacher: Future) -> Scores:
    """The students differ in their criterion alone, which has its default options."""
    options = experiment.options
    criterion = {
        PLAIN: ["label_smoothed_xent_w"],
        RDROP: ["label_smoothed_xent_w_with_rdrop"],
        LIVE: ["label_smoothed_xent_w_with_distillation", "--teacher", experiment.checkpoint(TEACHER)],
        SAVED: ["label_smoothed_xent_w_with_distillation", "--teacher", saved_teacher(experiment)],
    }[kind]
    if kind in (LIVE, SAVED):
        teacher.result()
    model = pipeline.transformer_flags(options.width, options.layers)
    flags = ["--criterion", *criterion, "--seed", seed, "--dropout", options.dropout, "--lr", options.lr]
    return experiment.run(f"{kind.lower().replace(' ', '-')}-seed{seed}", [*model, *schedule(options), *flags])


def markdown_table(results: dict[str, list[Scores]]) -> str:
    """A gain is over the plain student of the same seed."""
    rows = []
    for kind, runs in results.items():
        gain = ""
        if kind not in (TEACHER, PLAIN):
            pairs = zip(runs, results[PLAIN], strict=True)
            gain = mean_and_spread([run["bleu"] - plain["bleu"] for run, plain in pairs], "+.1f")
        bleu = mean_and_spread([run["bleu"] for run in runs])
        nll_loss = mean_and_spread([run["nll_loss"] for run in runs], ".3f")
        epochs = mean_and_spread([run["epochs"] for run in runs], ".0f")
        seconds = mean_and_spread([run["seconds"] for run in runs], ".0f")
        pace = mean_and_spread([run["seconds"] / run["epochs"] for run in runs])
        rows.append([kind, bleu, gain, nll_loss, epochs, seconds, pace])
    return markdown(["run", "test BLEU", "gain", "dev `nll_loss`", "epochs", "seconds", "seconds an epoch"], rows)


def remarks(results: dict[str, list[Scores]], options: argparse.Namespace) -> str:
    (teacher,) = results[TEACHER]
    text = f"Saving the teacher's top {options.top_k} took {teacher['saving_seconds']:.0f} seconds with start-up,"
    text += f" and {teacher['saved_megabytes']:.1f} MB.\n"
    for kind, runs in results.items():
        if cut_short := sum(run["epochs"] - run["best_epoch"] < options.patience for run in runs):
            text += f"{kind}: {cut_short} of {len(runs)} runs reached --max-epoch before their patience ran out.\n"
    return text


def parse_options() -> argparse.Namespace:
    parser = translation_parser(__doc__, "xentw-distillation")
    parser.add_argument("--teacher-width", type=positive, default=160, help="a multiple of 4")
    parser.add_argument("--teacher-layers", type=positive, default=2, help="of the encoder, and of the decoder")
    parser.add_argument("--teacher-dropout", type=float, default=0.3, help="of the teacher")
    parser.add_argument("--teacher-lr", type=float, default=0.004, help="the teacher's highest learning rate")
    parser.add_argument("--top-k", type=positive, default=32, help="classes that the saved teacher keeps")
    parser.add_argument("--warmup-updates", type=positive, default=200, help="of every run")
    parser.add_argument("--patience", type=positive, default=3, help="epochs without a lower dev nll_loss")
    parser.add_argument("--max-epoch", type=positive, default=40, help="a bound on the time")
    parser.set_defaults(pairs=10000, least_count=3, width=96, layers=1, dropout=0.2, lr=0.006)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    experiment = Experiment(options)
    with lanes(options.jobs) as queue:
        teacher = queue(train_and_save_teacher, experiment)
        pending = {TEACHER: [teacher], PLAIN: [], LIVE: [], SAVED: [], RDROP: []}
        for kind in (PLAIN, RDROP, LIVE, SAVED):  # First those that need not wait for the teacher.
            for seed in range(1, options.seeds + 1):
                pending[kind].append(queue(train_student, experiment, kind, seed, teacher))
        results = {kind: [run.result() for run in runs] for kind, runs in pending.items()}
    write_results(options.output, results, f"{markdown_table(results)}\n{remarks(results, options)}")


if __name__ == "__main__":
    run_script(main)
