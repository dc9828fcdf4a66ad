"""Words a second and peak memory of real `fairseq-train`, with the stock criterion and with ours.

    python scripts/benchmarks/training.py DATA --source en --target de

DATA holds tokenised train.SOURCE and train.TARGET. Run it with the Python of an environment that has xentw[fairseq].
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from measuring import touch_memory
from results import SAMPLED, SAMPLES, Row, save, use_huge_pages

from xentw.demo import pipeline
from xentw.sweeps import logs

TRAINING = (
    "--arch transformer --encoder-layers 3 --decoder-layers 3 --encoder-embed-dim 256 --encoder-ffn-embed-dim 512"
    " --encoder-attention-heads 4 --decoder-attention-heads 4 --share-decoder-input-output-embed --max-tokens 4096"
    " --optimizer adam --lr 5e-4 --label-smoothing 0.1 --required-batch-size-multiple 1 --cpu --seed 1 --num-workers 0"
    " --disable-validation --no-save --log-format json --log-interval 1"
)
CRITERIONS = {
    "stock fairseq": "label_smoothed_cross_entropy",
    "xentw, not fused": "label_smoothed_xent_w --smoothing-convention fairseq --fuse-projection off",
    "xentw": "label_smoothed_xent_w --smoothing-convention fairseq",
    SAMPLED: f"label_smoothed_xent_w --smoothing-convention fairseq --gradient-samples {SAMPLES}",
}
WARM_UP = 2
UPDATE_MIB = 3000  # more than any of these runs allocates


class Training:
    """A `fairseq-train` process that is paused between its updates."""

    def __init__(self, command: pipeline.Command) -> None:
        self.process = pipeline.start(command)
        os.kill(self.process.pid, signal.SIGSTOP)
        self.seconds: list[float] = []
        self.words: list[float] = []
        self.losses: list[float] = []

    def update(self) -> None:
        touch_memory(UPDATE_MIB)
        start, lines = time.perf_counter(), []
        os.kill(self.process.pid, signal.SIGCONT)
        for line in self.process.stdout:
            logger, _, record = logs.parse_line(line)
            if logger == "train_inner":
                os.kill(self.process.pid, signal.SIGSTOP)
                self.seconds.append(time.perf_counter() - start)
                self.words.append(record["wpb"])
                self.losses.append(record["loss"])
                return
            lines.append(line)
        sys.exit("".join(lines))

    def words_a_second(self) -> float:
        return sum(self.words[WARM_UP:]) / sum(self.seconds[WARM_UP:])

    def finish(self) -> float:
        """Let it end, and return its peak resident memory in MiB."""
        os.kill(self.process.pid, signal.SIGCONT)
        self.process.stdout.read()
        _, _, usage = os.wait4(self.process.pid, 0)
        return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def row(name: str, run: Training, baseline: Training) -> Row:
    gap = max(abs(ours - theirs) for ours, theirs in zip(run.losses, baseline.losses, strict=True))
    losses = {"last_loss": run.losses[-1], "largest_gap_in_loss": round(gap, 3)}
    return {"name": name, "words_a_second": run.words_a_second(), "mib": run.finish(), **losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--source", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--skip", action="append", default=[], help="leave out the runs whose name holds this")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--output", type=Path, help="the JSON file to keep the table in (default: print only)")
    arguments, extra_flags = parser.parse_known_args()
    if arguments.updates <= WARM_UP:
        parser.error(f"--updates must be over {WARM_UP}, since those are not timed")
    use_huge_pages()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        text = ["-s", arguments.source, "-t", arguments.target, "--trainpref", arguments.data / "train"]
        pipeline.run(["fairseq-preprocess", *text, "--destdir", folder], Path(folder) / "output.log")
        runs = {}
        for name, criterion in CRITERIONS.items():
            if any(word in name for word in arguments.skip):
                continue
            flags = f"{TRAINING} --max-update {arguments.updates} --criterion {criterion}".split()
            runs[name] = Training(
                ["fairseq-train", folder, *flags, "--save-dir", Path(folder) / "unused", *extra_flags]
            )
            cleanup.callback(runs[name].process.kill)
        # The runs take turns, so that a drift in the machine's speed hits them all.
        for _ in range(arguments.updates):
            for run in runs.values():
                run.update()
        baseline = next(iter(runs.values()))
        rows = [row(name, run, baseline) for name, run in runs.items()]
    save(arguments.output, "training", rows)
    for found in rows[1:]:
        print(
            f"{found['name']}: the losses differ from the first run's by at most {found['largest_gap_in_loss']} bits."
        )


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
