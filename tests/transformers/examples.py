"""The examples of docs/transformers.md."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/transformers.md").read_text(encoding="utf-8")
CHAT, CLASSIFIER, LIVE_TEACHER, SAVED_TEACHER, SAVED_CHAT_TEACHER, CONVERTERS, DPO = re.findall(
    r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE
)


def save(name, model, tokenizer):
    """In a folder that has the real model's name."""
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)
