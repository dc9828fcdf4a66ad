"""Time and memory of a causal model's training with label smoothing 0.1, in transformers' Trainer and in ours.

    python scripts/benchmarks/trainer.py TEXT [CASE ...]

TEXT has one sentence a line. The cases are:

    step       forward and backward on a padded batch, in both trainers. The optimiser, which they share, is left out
    share      a whole update on a packed batch, AdamW included, with the exact gradient and with the sampled one. The
               models are new and narrower, and of several depths, which changes the head's share of the matmuls
"""

import argparse
import copy
import itertools
import tempfile
from pathlib import Path

from results import OURS, SAMPLED, SAMPLES, Row, save, use_huge_pages

use_huge_pages()

import torch  # noqa: E402
import transformers  # noqa: E402
from measuring import Step, measure  # noqa: E402
from transformers import PreTrainedModel, PreTrainedTokenizerBase  # noqa: E402

import xentw.transformers  # noqa: E402

Batch = dict[str, torch.Tensor]
SMOOTHING = 0.1
SMALL_BATCH = 64  # positions, with which the kernels are compiled
PACKED_LENGTH = 128
SHARE_WIDTH, SHARE_HEADS, SHARE_LAYERS = 384, 6, (2, 6, 12, 24)


def sentences(tokenizer: PreTrainedTokenizerBase, text: Path, most: int) -> list[list[int]]:
    with text.open(encoding="utf-8") as file:
        return [tokenizer(line.strip())["input_ids"] for line in itertools.islice(filter(str.strip, file), most)]


def padded_batch(tokenizer: PreTrainedTokenizerBase, text: Path, positions: int) -> Batch:
    """The first sentences, as many as fit into `positions` once they are padded to the longest."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    examples = sentences(tokenizer, text, positions)
    longest = itertools.accumulate(map(len, examples), max)
    rows = sum(count * length <= positions for count, length in enumerate(longest, 1))
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return dict(collate([{"input_ids": tokens} for tokens in examples[: max(rows, 1)]]))


def packed_batch(tokenizer: PreTrainedTokenizerBase, text: Path, positions: int) -> Batch:
    """The first sentences end to end, with no padding."""
    length = min(positions, PACKED_LENGTH)
    tokens = [token for line in sentences(tokenizer, text, positions) for token in (*line, tokenizer.eos_token_id)]
    rows = min(positions, len(tokens)) // length
    input_ids = torch.tensor(tokens[: rows * length]).view(rows, length)
    return {"input_ids": input_ids, "labels": input_ids}


def training_arguments(smoothing: float) -> transformers.TrainingArguments:
    with tempfile.TemporaryDirectory() as folder:
        return transformers.TrainingArguments(folder, label_smoothing_factor=smoothing, report_to="none")


def forward_and_backward(trainer: transformers.Trainer, batch: Batch) -> float:
    torch.manual_seed(0)  # the same dropout, so that the losses can be compared
    trainer.current_gradient_accumulation_steps = 1
    return trainer.training_step(trainer.model, dict(batch)).item()


def step_rows(model: PreTrainedModel, batch: Batch, small: Batch, rounds: int) -> list[Row]:
    arguments = training_arguments(SMOOTHING)
    trainers = {
        "transformers": transformers.Trainer(model, arguments),
        OURS: xentw.transformers.Trainer(model, arguments),
    }
    losses = {}

    def step(name: str, batch: Batch) -> None:
        losses[name] = forward_and_backward(trainers[name], batch)
        model.zero_grad()

    for name in trainers:
        step(name, small)
    steps = {name: lambda name=name: step(name, batch) for name in trainers}
    rows = measure(steps, arguments.device, rounds, ready=steps)
    return [row | {"loss": round(losses[row["name"]], 5)} for row in rows]


def update_rows(model: PreTrainedModel, batch: Batch, small: Batch, rounds: int) -> list[Row]:
    """Of the exact gradient, and of the sampled one. They take turns at updating one model."""
    arguments = training_arguments(0)
    trainers = {
        name: xentw.transformers.Trainer(
            model, arguments, loss=xentw.CrossEntropyLoss(label_smoothing=SMOOTHING, gradient_samples=samples)
        )
        for name, samples in {OURS: None, SAMPLED: SAMPLES}.items()
    }
    optimiser = torch.optim.AdamW(model.parameters(), arguments.learning_rate, fused=True)  # as the Trainer's own

    def update_by(trainer: transformers.Trainer, batch: Batch) -> Step:
        def update() -> None:
            forward_and_backward(trainer, batch)
            torch.nn.utils.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
            optimiser.step()
            model.zero_grad()

        return update

    for trainer in trainers.values():
        update_by(trainer, small)()
    steps = {name: update_by(trainer, batch) for name, trainer in trainers.items()}
    return measure(steps, arguments.device, rounds, ready=steps)


def heads_share(model: PreTrainedModel) -> float:
    """Of the weights that each position is multiplied by."""
    in_head = model.get_output_embeddings().weight.numel()
    layers = (module for module in model.base_model.modules() if not isinstance(module, torch.nn.Embedding))
    in_body = sum(matrix.numel() for layer in layers for matrix in layer.parameters(recurse=False) if matrix.dim() > 1)
    return in_head / (in_head + in_body)


def share_row(like: PreTrainedModel, layers: int, batch: Batch, small: Batch, rounds: int) -> Row:
    config = copy.deepcopy(like.config)
    config.hidden_size, config.num_attention_heads, config.num_hidden_layers = SHARE_WIDTH, SHARE_HEADS, layers
    model = transformers.AutoModelForCausalLM.from_config(config)
    seconds = {row["name"]: row["seconds"] for row in update_rows(model, batch, small, rounds)}
    return {
        "name": layers,
        "share": f"{heads_share(model):.0%}",
        "exact": round(1000 * seconds[OURS]),
        "sampled": round(1000 * seconds[SAMPLED]),
        "speed_up": f"{seconds[OURS] / seconds[SAMPLED]:.2f}",
    }


SHARE_COLUMNS = {
    "name": "layers",
    "share": "the head's share",
    "exact": "exact, ms",
    "sampled": f"{SAMPLES} samples, ms",
    "speed_up": "speed-up",
}
POSITIONS = {"step": 2048, "share": 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("cases", nargs="*", help="by default all")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--positions", type=int, help="in a batch (default: 2048, and 1024 for `share`)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file to keep the tables in")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(POSITIONS):
        parser.error(f"unknown case {unknown.pop()}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    for case in options.cases or POSITIONS:
        make_batch = padded_batch if case == "step" else packed_batch
        batch = make_batch(tokenizer, options.text, options.positions or POSITIONS[case])
        small = make_batch(tokenizer, options.text, SMALL_BATCH)
        facts = {
            "transformers": transformers.__version__,
            "model": options.model,
            "batch": list(batch["labels"].shape),
            "labels": int((batch["labels"][:, 1:] != -100).sum()),
        }
        if case == "step":
            save(options.output, case, step_rows(model, batch, small, options.rounds), **facts)
        else:
            rows = [share_row(model, layers, batch, small, options.rounds) for layers in SHARE_LAYERS]
            save(options.output, case, rows, columns=SHARE_COLUMNS, width=SHARE_WIDTH, **facts)


if __name__ == "__main__":
    main()
