"""The page's examples as they are written, with tiny models in folders that have the real models' names."""

import inspect
import math
from types import SimpleNamespace

import pytest
import transformers

import xentw.transformers
from tests.support.commands import run
from tests.transformers import examples
from tests.transformers.models import TOKENS, assert_same, build, padded, ragged_examples, tokenizer
from tests.transformers.training import one_step, taught_by, trainer_for


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_classifier(capsys):
    config = transformers.DistilBertConfig(**TOKENS, dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    examples.save("distilbert/distilbert-base-uncased", transformers.DistilBertModel(config), tokenizer())
    exec(examples.CLASSIFIER, {})
    assert "eval_token_accuracy" in capsys.readouterr().out


def test_teachers_and_dpo():
    words = tokenizer(ids=range(70))
    words.add_special_tokens({"pad_token": "<|endoftext|>"})
    examples.save("distilbert/distilgpt2", build("gpt2", vocab_size=71), words)
    examples.save("openai-community/gpt2", build("gpt2", seed=1, vocab_size=71), words)
    namespace = {}
    for example in (examples.LIVE_TEACHER, examples.SAVED_TEACHER):
        exec(example, namespace)
        *steps, _summary = namespace["trainer"].state.log_history
        assert [step["distillation_loss"] > 0 for step in steps] == [True, True, True]
    exec(examples.DPO, namespace)
    assert namespace["dpo_loss"].item() == pytest.approx(math.log(2), abs=0.01)  # The student has hardly moved.
    assert namespace["student"].lm_head.weight.grad.any()


@pytest.mark.parametrize("source", ["vllm", "axolotl"])
def test_the_converters(source, tmp_path):
    namespace = {}
    exec(examples.CONVERTERS, namespace)
    teacher, data, converted = build("llama", seed=1), ragged_examples(2), []
    for example in data:
        top = teacher(**padded([example])).logits[0, :-1].log_softmax(-1).topk(4)
        entries = [dict(zip(*row, strict=True)) for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)]
        if source == "vllm":
            entries = [{token: SimpleNamespace(logprob=value) for token, value in entry.items()} for entry in entries]
            columns = namespace["from_vllm"]([None, *entries])
        else:
            answer = [
                [{"token": f"token_id:{token}", "logprob": value} for token, value in entry.items()]
                for entry in entries[1:]
            ]
            columns = namespace["from_axolotl"](example["input_ids"], answer)
        converted.append(example | columns)
    options = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}
    found, expected = (
        one_step(trainer_for(build("llama"), rows, tmp_path, options))
        for rows in (converted, taught_by(teacher, data, 4))
    )
    assert_same(found, expected)


def test_the_public_names_and_their_keywords():
    """Users' programs rely on these."""
    assert {"Seq2SeqTrainer", "Trainer", "model_loss", "model_scores", "model_top_k"} < set(xentw.transformers.__all__)
    keywords = {"loss", "normalize_by", "teacher", "teacher_tokenizer"}
    keywords |= {f"distillation_{name}" for name in ("alpha", "divergence", "temperature", "jsd_beta")}
    for name in ("Seq2SeqTrainer", "Trainer", "model_loss"):
        assert keywords <= set(inspect.signature(getattr(xentw.transformers, name)).parameters)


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
