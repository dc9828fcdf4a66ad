"""The page's examples as they are written, with tiny models in folders that have the real models' names."""

import inspect
import math
import re
from pathlib import Path

import pytest
import transformers

import xentw.transformers
from tests.support.commands import run
from tests.transformers.models import TOKENS, build, tokenizer

PAGE = (Path(__file__).parents[2] / "docs/transformers.md").read_text(encoding="utf-8")
TRANSLATION, CLASSIFICATION = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def run_example(code, name, model):
    model.save_pretrained(name)
    tokenizer().save_pretrained(name)
    namespace = {}
    exec(code, namespace)
    assert namespace["trainer"].state.global_step == 3
    return namespace


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_translation():
    namespace = run_example(TRANSLATION, "google-t5/t5-small", build("t5"))
    assert math.isfinite(namespace["result"].metrics["test_loss"])
    assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in Path("translator").iterdir()}


def test_classification(capsys):
    config = transformers.DistilBertConfig(**TOKENS, dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    run_example(CLASSIFICATION, "distilbert/distilbert-base-uncased", transformers.DistilBertModel(config))
    assert "eval_recall_1" in capsys.readouterr().out


def test_the_public_names_and_their_keywords():
    """Users' programs rely on these."""
    assert xentw.transformers.__all__ == ["Seq2SeqTrainer", "Trainer", "model_loss"]
    expected = {"loss": None, "teacher": None, "distillation_alpha": 0.5, "distillation_divergence": "forward_kl"}
    expected["distillation_temperature"] = 1.0
    assert re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE) == list(expected)
    for name in xentw.transformers.__all__:
        parameters = inspect.signature(getattr(xentw.transformers, name)).parameters
        assert {key: parameters[key].default for key in expected} == expected


@pytest.mark.slow
def test_importing_it_loads_no_fairseq_and_patches_nothing():
    code = (
        "import sys, torch, transformers\n"
        "owners = torch.nn.functional, torch.nn.Linear, transformers.Trainer, transformers.Seq2SeqTrainer\n"
        "before = [dict(vars(owner)) for owner in owners]\n"
        "import xentw.transformers\n"
        "print('found', 'fairseq' in sys.modules, before == [dict(vars(owner)) for owner in owners])"
    )
    assert "found False True" in run("python", "-c", code).output
