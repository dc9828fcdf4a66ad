"""Time and memory of a causal model's training step with label smoothing, in transformers' Trainer and in ours.

    python scripts/benchmarks/trainer.py TEXT

TEXT has one sentence a line. A step is `Trainer.training_step`, forward and backward, on a padded batch; the optimiser,
which is the same for both, is left out. Both are given `label_smoothing_factor=0.1`.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from results import save, use_huge_pages

use_huge_pages()

import torch  # noqa: E402
import transformers  # noqa: E402
from measuring import measure  # noqa: E402

import xentw.transformers  # noqa: E402

TRAINERS = {"transformers": transformers.Trainer, "xentw": xentw.transformers.Trainer}


def padded_batch(
    tokenizer: transformers.PreTrainedTokenizerBase, text: Path, positions: int
) -> dict[str, torch.Tensor]:
    """The first sentences, as many as fit into `positions` once they are padded to the longest."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with text.open(encoding="utf-8") as file:
        examples = [tokenizer(line.strip()) for line in itertools.islice(filter(str.strip, file), positions)]
    longest = itertools.accumulate((len(example["input_ids"]) for example in examples), max)
    rows = sum(count * length <= positions for count, length in enumerate(longest, 1))
    return dict(transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)(examples[: max(rows, 1)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--positions", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a JSON file to keep the table in")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    batch, small = (padded_batch(tokenizer, options.text, positions) for positions in (options.positions, 64))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, label_smoothing_factor=0.1, report_to="none")
        trainers = {name: cls(model, arguments) for name, cls in TRAINERS.items()}
    losses = {}

    def step(name: str, batch: dict[str, torch.Tensor]) -> None:
        torch.manual_seed(0)  # the same dropout, so that the losses can be compared
        trainers[name].current_gradient_accumulation_steps = 1
        losses[name] = trainers[name].training_step(model, dict(batch)).item()
        model.zero_grad()

    for name in trainers:
        step(name, small)  # compiles
    steps = {name: lambda name=name: step(name, batch) for name in trainers}
    rows = measure(steps, arguments.device, options.rounds, ready=steps)
    facts = {
        "transformers": transformers.__version__,
        "model": options.model,
        "batch": list(batch["labels"].shape),
        "labels": int((batch["labels"][:, 1:] != -100).sum()),
    }
    save(options.output, "step", [row | {"loss": round(losses[row["name"]], 5)} for row in rows], **facts)
    print(f"\n{facts}\nlosses: {losses}")


if __name__ == "__main__":
    main()
