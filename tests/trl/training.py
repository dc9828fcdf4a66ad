"""TRL's trainer and ours, on tiny models."""

import datasets
import huggingface_hub.constants
import trl

from tests.transformers.models import CLASSES, tokenizer
from tests.transformers.training import ONE_STEP
from xentw.trl import SFTTrainer

# The hub's client may have read its environment before a test could set it.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
datasets.disable_progress_bars()

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}w4 {% generation %}{{ message.content }} w2 {% endgeneration %}"
    "{% else %}w5 {{ message.content }} w2 {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}w4 {% endif %}"
)


def chat_tokenizer(ids=range(CLASSES)):
    words = tokenizer(ids=ids)
    words.chat_template = CHAT_TEMPLATE
    return words


def chats(rows=12):
    def words(start, count):
        return " ".join(f"w{6 + (start + 3 * index) % 17}" for index in range(count))

    return [
        {
            "messages": [
                {"role": "user", "content": words(row, 1 + row % 3)},
                {"role": "assistant", "content": words(5 * row, 1 + row % 4)},
            ]
        }
        for row in range(rows)
    ]


def sft_trainer(model, examples, folder, options=None, cls=SFTTrainer, **arguments):
    data = datasets.Dataset.from_list(examples) if isinstance(examples, list) else examples
    config = trl.SFTConfig(str(folder), **ONE_STEP | {"bf16": False} | arguments)
    return cls(model, config, train_dataset=data, eval_dataset=data, processing_class=chat_tokenizer(), **options or {})


def log_of(trainer):
    """The log of a run, without its timings."""
    trainer.train()
    return [
        {key: value for key, value in entry.items() if not key.endswith(("_runtime", "_per_second", "_time"))}
        for entry in trainer.state.log_history
    ]
