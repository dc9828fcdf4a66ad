"""Time and memory of a fine-tuning step with label smoothing, in TRL's SFTTrainer and in ours.

    python scripts/benchmarks/sft.py TEXT

TEXT has one sentence a line, which TRL packs into rows. A step is `training_step`, forward and backward; the optimiser,
which is the same for both, is left out. Both have the same model, batch and huge pages, and neither recomputes
activations. Every label is scored, since on a CPU only xentw skips the ignored ones. TRL's step without smoothing,
in which its own fused head is all that runs, is shown for scale.
"""

import argparse
import itertools
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

from results import save, use_huge_pages

use_huge_pages()
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402
from measuring import measure  # noqa: E402

import xentw.trl  # noqa: E402

SMOOTHING = 0.1


def make_trainers(options: argparse.Namespace, folder: str) -> dict[str, trl.SFTTrainer]:
    with options.text.open(encoding="utf-8") as file:
        lines = [line.strip() for line in itertools.islice(filter(str.strip, file), options.positions)]
    data = datasets.Dataset.from_dict({"text": lines})
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def make(cls: type[trl.SFTTrainer], smoothing: float) -> trl.SFTTrainer:
        arguments = trl.SFTConfig(
            folder,
            label_smoothing_factor=smoothing,
            packing=True,
            packing_strategy="wrapped",
            max_length=options.length,
            bf16=torch.cuda.is_available(),
            report_to="none",
        )
        trainer = cls(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.current_gradient_accumulation_steps = 1
        return trainer

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # TRL's, that smoothing is slow
        return {
            "TRL": make(trl.SFTTrainer, SMOOTHING),
            "xentw": make(xentw.trl.SFTTrainer, SMOOTHING),
            "TRL, without smoothing": make(trl.SFTTrainer, 0.0),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--positions", type=int, default=2048)
    parser.add_argument("--length", type=int, default=512, help="of a packed row")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, help="a JSON file to keep the table in")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        trainers = make_trainers(options, folder)
    baseline = trainers["TRL"]
    rows = baseline.train_dataset.select(range(max(1, options.positions // options.length)))
    batch = baseline.data_collator(list(rows))
    losses = {}

    def step(name: str, batch: dict[str, torch.Tensor]) -> None:
        trainer = trainers[name]
        torch.manual_seed(0)  # the same dropout, so that the losses can be compared
        losses[name] = trainer.training_step(trainer.model, dict(batch)).item()
        trainer.model.zero_grad()

    for name in trainers:
        step(name, {key: value[:1, :32] for key, value in batch.items()})  # compiles
    steps = {name: partial(step, name, batch) for name in trainers}
    table = measure(steps, baseline.args.device, options.rounds, ready=steps, once=["TRL, without smoothing"])
    facts = {
        "transformers": transformers.__version__,
        "trl": trl.__version__,
        "model": options.model,
        "batch": list(batch["labels"].shape),
    }
    save(options.output, "sft", [row | {"loss": round(losses[row["name"]], 5)} for row in table], **facts)
    print(f"\n{facts}\nlosses: {losses}")


if __name__ == "__main__":
    main()
