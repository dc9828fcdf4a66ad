"""Words a second and peak memory of real `fairseq-train`, with the stock criterion and with ours.

    python scripts/benchmark_training.py DATA --source en --target de

DATA holds tokenised train.SOURCE and train.TARGET. Run it with the Python of an environment that has xentw[fairseq].
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

TRAINING = (
    "--arch transformer --encoder-layers 3 --decoder-layers 3 --encoder-embed-dim 256 --encoder-ffn-embed-dim 512"
    " --encoder-attention-heads 4 --decoder-attention-heads 4 --share-decoder-input-output-embed --max-tokens 4096"
    " --optimizer adam --lr 5e-4 --label-smoothing 0.1 --required-batch-size-multiple 1 --cpu --seed 1 --num-workers 0"
    " --disable-validation --no-save --log-format json --log-interval 1"
)
CRITERIONS = {
    "stock": "label_smoothed_cross_entropy",
    "unfused xentw": "label_smoothed_xent_w --smoothing-convention fairseq --fuse-projection off",
    "xentw": "label_smoothed_xent_w --smoothing-convention fairseq",
}
WARM_UP = 2


def command(name: str, *arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


class Training:
    """A `fairseq-train` process that is paused between its updates."""

    def __init__(self, arguments: list[object]) -> None:
        words = command("fairseq-train", *arguments)
        self.process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        os.kill(self.process.pid, signal.SIGSTOP)
        self.seconds: list[float] = []
        self.words: list[float] = []
        self.losses: list[float] = []

    def update(self) -> None:
        start, lines = time.perf_counter(), []
        os.kill(self.process.pid, signal.SIGCONT)
        for line in self.process.stdout:
            if "| train_inner |" in line:
                os.kill(self.process.pid, signal.SIGSTOP)
                self.seconds.append(time.perf_counter() - start)
                record = json.loads(line.split(" | ")[-1])
                self.words.append(float(record["wpb"]))
                self.losses.append(float(record["loss"]))
                return
            lines.append(line)
        sys.exit("".join(lines))

    def words_a_second(self) -> float:
        return sum(self.words[WARM_UP:]) / sum(self.seconds[WARM_UP:])

    def finish(self) -> float:
        """Let it end, and return its peak resident memory in MiB."""
        os.kill(self.process.pid, signal.SIGCONT)
        self.process.stdout.read()
        return os.wait4(self.process.pid, 0)[2].ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def report(runs: dict[str, Training]) -> None:
    print(f"{'':18}{'words/s':>9}{'speed-up':>10}{'peak MiB':>10}{'last loss':>11}{'largest gap in loss':>21}")
    for name, run in runs.items():
        speed, stock = run.words_a_second(), runs["stock"]
        gap = max(abs(ours - theirs) for ours, theirs in zip(run.losses, stock.losses, strict=True))
        timing = f"{speed:9.0f}{speed / stock.words_a_second():9.2f}x"
        print(f"{name:18}{timing}{run.finish():10.0f}{run.losses[-1]:11.3f}{gap:21.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--source", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--updates", type=int, default=20)
    arguments, extra_flags = parser.parse_known_args()
    if arguments.updates <= WARM_UP:
        parser.error(f"--updates must be over {WARM_UP}, since those are not timed")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        text = ["-s", arguments.source, "-t", arguments.target, "--trainpref", arguments.data / "train"]
        done = subprocess.run(command("fairseq-preprocess", *text, "--destdir", folder), capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        runs = {}
        for name, criterion in CRITERIONS.items():
            flags = f"{TRAINING} --max-update {arguments.updates} --criterion {criterion}".split()
            runs[name] = Training([folder, *flags, "--save-dir", Path(folder) / "unused", *extra_flags])
            cleanup.callback(runs[name].process.kill)
        # The runs take turns, so that a drift in the machine's speed hits them all.
        for _ in range(arguments.updates):
            for run in runs.values():
                run.update()
        report(runs)


if __name__ == "__main__":
    main()
