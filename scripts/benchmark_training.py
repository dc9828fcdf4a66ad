"""Words a second and peak memory of real `fairseq-train`, with the stock criterion and with ours.

    python scripts/benchmark_training.py DATA --source en --target de

DATA holds tokenised train.SOURCE and train.TARGET. Run it with the Python of an environment that has xentw[fairseq].
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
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


def run(command: str, *arguments: object) -> tuple[str, float]:
    """A fairseq command's output, and its peak resident memory in MiB."""
    words = [str(Path(sys.executable).with_name(command)), *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(words, stdout=log, stderr=log).pid, 0)
        log.seek(0)
        if status:
            sys.exit(log.read())
        return log.read(), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--source", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--updates", type=int, default=20)
    arguments, extra_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        languages = ["-s", arguments.source, "-t", arguments.target]
        run("fairseq-preprocess", *languages, "--trainpref", arguments.data / "train", "--destdir", folder)
        print(f"{'':18}{'words/s':>9}{'speed-up':>10}{'peak MiB':>10}{'last loss':>11}{'largest gap in loss':>21}")
        baseline = None
        for name, criterion in CRITERIONS.items():
            flags = f"{TRAINING} --max-update {arguments.updates} --criterion {criterion}".split()
            output, peak = run("fairseq-train", folder, *flags, "--save-dir", Path(folder) / "unused", *extra_flags)
            updates = [json.loads(line.split(" | ")[-1]) for line in output.splitlines() if "| train_inner |" in line]
            timed = [(float(update["wpb"]), float(update["wps"])) for update in updates[WARM_UP:]]
            speed = sum(words for words, _ in timed) / sum(words / rate for words, rate in timed)
            losses = [float(update["loss"]) for update in updates]
            baseline = baseline or (speed, losses)
            gap = max(abs(ours - stock) for ours, stock in zip(losses, baseline[1], strict=True))
            print(
                f"{name:18}{speed:9.0f}{speed / baseline[0]:9.2f}x{peak:10.0f}{losses[-1]:11.3f}{gap:21.3f}", flush=True
            )


if __name__ == "__main__":
    main()
