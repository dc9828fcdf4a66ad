"""Measure what the sampled gradient costs and saves: train a translation model from scratch with it and without.

Runs with the same seed start alike, and see the same batches and the same dropout. Finished runs are kept, so the same
command picks up where an interrupted one stopped.
"""

import argparse
import statistics

from experimenting import Scores, markdown, mean_and_spread, positive, run_script, write_results
from translating import Experiment, lanes, translation_parser

from xentw.demo import pipeline

EXACT = "exact"


def training_flags(options: argparse.Namespace, samples: int | None, seed: int) -> list[str]:
    flags = f"--criterion label_smoothed_xent_w --seed {seed} --dropout {options.dropout} --lr {options.lr}"
    flags += f" --lr-scheduler polynomial_decay --warmup-updates {options.updates // 10}"
    flags += f" --max-update {options.updates} --total-num-update {options.updates}"
    if samples is not None:
        flags += f" --gradient-samples {samples}"
    return [*pipeline.transformer_flags(options.width, options.layers), *flags.split()]


def markdown_table(results: dict[str, list[Scores]]) -> str:
    exact_seconds = statistics.mean(run["seconds"] for run in results[EXACT])
    forms = {"nll_loss": ".3f", "nll_rare": ".2f", "bleu": ".1f", "seconds": ".0f"}
    rows = []
    for gradient, runs in results.items():
        cells = [mean_and_spread([run[measure] for run in runs], form) for measure, form in forms.items()]
        speed_up = exact_seconds / statistics.mean(run["seconds"] for run in runs)
        rows.append([gradient, *cells, f"{speed_up:.2f}"])
    return markdown(["gradient", "dev `nll_loss`", "dev `nll_rare`", "test BLEU", "seconds", "speed-up"], rows)


def main() -> None:
    parser = translation_parser(__doc__, "xentw-sampled-gradient")
    parser.add_argument("--samples", type=positive, nargs="+", default=[16, 64], help="each K to try")
    parser.add_argument("--updates", type=positive, default=1300, help="of each run")
    parser.set_defaults(least_count=2, width=128, layers=2, dropout=0.1, lr=0.004)
    options = parser.parse_args()
    experiment = Experiment(options)

    # The exact run is each seed's last, so that if one run has the machine to itself at the end, it is no sampled one.
    gradients = {f"K = {samples}": samples for samples in options.samples} | {EXACT: None}
    pending = {gradient: [] for gradient in (EXACT, *gradients)}
    with lanes(options.jobs) as queue:
        for seed in range(1, options.seeds + 1):
            for gradient, samples in gradients.items():
                name = f"{samples or EXACT}-seed{seed}"
                pending[gradient].append(queue(experiment.run, name, training_flags(options, samples, seed)))
        results = {gradient: [run.result() for run in runs] for gradient, runs in pending.items()}
    write_results(options.output, results, markdown_table(results))


if __name__ == "__main__":
    run_script(main)
