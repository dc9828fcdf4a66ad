"""Fine-tune a pretrained language model with the exact gradient and with the sampled one. Needs [transformers].

Runs with the same seed see the same batches and the same dropout. Finished runs are kept, so the same command picks up
where an interrupted one stopped.
"""

import argparse
import functools
import statistics
import time
from pathlib import Path

import torch
import transformers
from experimenting import (
    Scores,
    claim_output,
    digest,
    make_parser,
    markdown,
    mean_and_spread,
    measured_once,
    positive,
    run_script,
    write_results,
)

import xentw
import xentw.transformers
from xentw.demo import pipeline

EXACT = "exact"
_FREE_OPTIONS = ("data", "output", "seeds", "samples")


class StepTimes(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def read_blocks(path: Path, tokenizer: transformers.PreTrainedTokenizerBase, length: int) -> torch.Tensor:
    """The file's sentences, each with an end token, cut into rows of `length` tokens."""
    sentences = tokenizer(pipeline.read_sentences(path))["input_ids"]
    tokens = torch.tensor([token for sentence in sentences for token in (*sentence, tokenizer.eos_token_id)])
    rows = len(tokens) // length
    if rows == 0:
        raise ValueError(f"{path} has fewer than {length} tokens")
    return tokens[: rows * length].view(rows, length)


@torch.no_grad()
def dev_loss(model: transformers.PreTrainedModel, blocks: torch.Tensor) -> float:
    """In nats a token, by the model's own loss and not by xentw's."""
    model.eval()
    total = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in blocks.split(4))
    return total / len(blocks)


def load_model(name: str) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def fine_tune(
    options: argparse.Namespace, train: torch.Tensor, dev: torch.Tensor, samples: int | None, seed: int
) -> Scores:
    model = load_model(options.model)
    arguments = transformers.TrainingArguments(
        output_dir=str(options.output / "trainer"),
        max_steps=options.updates,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.lr,
        warmup_steps=options.updates // 10,
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=10,
    )
    times = StepTimes()
    xentw.transformers.Trainer(
        model=model,
        args=arguments,
        train_dataset=[{"input_ids": block, "labels": block} for block in train],
        callbacks=[times],
        loss=xentw.CrossEntropyLoss(gradient_samples=samples),
    ).train()
    # The median leaves out the first update, which may compile.
    return {
        "dev_loss": dev_loss(model, dev),
        "seconds": sum(times.seconds),
        "seconds_an_update": statistics.median(times.seconds),
    }


def markdown_table(pretrained: Scores, results: dict[str, list[Scores]]) -> str:
    exact_pace = statistics.mean(run["seconds_an_update"] for run in results[EXACT])
    forms = {"dev_loss": ".4f", "seconds": ".0f", "seconds_an_update": ".2f"}
    rows = [["before fine-tuning", f"{pretrained['dev_loss']:.4f}", "", "", ""]]
    for gradient, runs in results.items():
        cells = [mean_and_spread([run[measure] for run in runs], form) for measure, form in forms.items()]
        speed_up = exact_pace / statistics.mean(run["seconds_an_update"] for run in runs)
        rows.append([gradient, *cells, f"{speed_up:.2f}"])
    return markdown(["gradient", "dev loss, nats", "seconds", "median update, seconds", "speed-up"], rows)


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, "xentw-sampled-fine-tuning", "folder of train.LANGUAGE and dev.LANGUAGE")
    parser.add_argument("--language", default="en", help="suffix of the files, which have one sentence a line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--samples", type=positive, nargs="+", default=[64], help="each K to try")
    parser.add_argument("--seeds", type=positive, default=1, help="runs of each kind")
    parser.add_argument("--updates", type=positive, default=60, help="of each run")
    parser.add_argument("--batch-size", type=positive, default=8, help="rows of an update")
    parser.add_argument("--length", type=positive, default=128, help="tokens of a row")
    parser.add_argument("--dev-rows", type=positive, help="score the first so many rows, not all")
    parser.add_argument("--lr", type=float, default=2e-4, help="the highest learning rate")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    train = read_blocks(options.data / f"train.{options.language}", tokenizer, options.length)
    dev = read_blocks(options.data / f"dev.{options.language}", tokenizer, options.length)[: options.dev_rows]
    settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS}
    claim_output(options.output, settings | {"text": digest([train.tolist(), dev.tolist()])})

    pretrained = measured_once(
        options.output / "pretrained.json", lambda: {"dev_loss": dev_loss(load_model(options.model), dev)}
    )
    gradients = {EXACT: None} | {f"K = {samples}": samples for samples in options.samples}
    results: dict[str, list[Scores]] = {gradient: [] for gradient in gradients}
    for seed in range(1, options.seeds + 1):
        for gradient, samples in gradients.items():
            run = functools.partial(fine_tune, options, train, dev, samples, seed)
            results[gradient].append(measured_once(options.output / f"{samples or EXACT}-seed{seed}.json", run))
    write_results(options.output, {"before fine-tuning": [pretrained]} | results, markdown_table(pretrained, results))


if __name__ == "__main__":
    run_script(main)
