"""Whatever loads a model gets the distribution that was trained."""

import copy
import math
import re

import pytest
import torch
from fairseq import checkpoint_utils, hub_utils

from tests.support.building import LANGUAGE_MODEL
from tests.support.classification import CLASSIFIER, write_classification
from tests.support.commands import run
from tests.support.training import train
from xentw.checkpoints.distribution import Distribution, has_trained_distribution, raw_scores
from xentw.checkpoints.loading import read_plain
from xentw.cli.main import main

BOTH = "--loss-temperature 2 --loss-softcap 3 --max-update 4".split()
EVALUATION = "--cpu --batch-size 12 --num-workers 0 --log-format json".split()
PLAIN = {"loss_temperature": 1.0, "loss_softcap": None}
SAMPLING = '{"beam": 1, "sampling": true, "max_len_b": 8}'


def trained_logits(logits):
    return 3 * torch.tanh(logits / 3) / 2


def load(path, **overrides):
    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)], arg_overrides=overrides)
    return model.eval()


@pytest.fixture(scope="module")
def translator(data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("translator")
    bleu = ["--eval-bleu", "--eval-bleu-args", SAMPLING, "--batch-size-valid", 4]  # Later batches follow a generation.
    return train(data, save_dir, *BOTH, *bleu), save_dir / "checkpoint_last.pt"


def test_a_masked_class_stays_masked_under_the_cap():
    capped = Distribution(temperature=2.0, softcap=3.0).of_logits(torch.tensor([1.0, -math.inf]))
    assert capped.tolist() == pytest.approx([3 * math.tanh(1 / 3) / 2, -math.inf])


def test_a_loaded_model_applies_it_once(translator, data):
    _, path = translator
    tokens = torch.tensor([[4, 5, 6, 2]])
    batch = {"src_tokens": tokens, "src_lengths": torch.tensor([4]), "prev_output_tokens": tokens}
    raw = load(path, **PLAIN)
    logits, features = (raw(**batch, features_only=only)[0] for only in (False, True))
    hub_model, _ = hub_utils.from_pretrained(str(path.parent), f"{path.name}:{path.name}", str(data))["models"]
    for model in (load(path), copy.deepcopy(load(path)), hub_model.eval()):
        assert has_trained_distribution(model)
        torch.testing.assert_close(model(**batch)[0], trained_logits(logits))
        torch.testing.assert_close(model(**batch, features_only=True)[0], features)
        with raw_scores(model):
            torch.testing.assert_close(model(**batch)[0], logits)
        torch.testing.assert_close(model(**batch)[0], trained_logits(logits))


@pytest.mark.slow
def test_validating_and_scoring_give_trainings_loss(translator, data):
    result, path = translator
    (expected,) = result.series("valid_nll_loss", "valid")
    validated = run("fairseq-validate", data, "--path", path, "--task", "translation", *EVALUATION)
    assert validated.series("valid_nll_loss", "valid") == pytest.approx([expected], abs=0.0011)

    scored = run("fairseq-generate", data, "--path", path, "--gen-subset", "valid", "--score-reference", *EVALUATION)
    bits = [float(each) for line in re.findall(r"^P-\d+\t(.*)", scored.output, re.MULTILINE) for each in line.split()]
    assert -sum(bits) / len(bits) == pytest.approx(expected, abs=0.0011)


@pytest.mark.slow
def test_eval_bleu_samples_from_it(translator, data, tmp_path):
    """With one seed, it draws what a plain model draws under the generator's own temperature."""
    flags = ["--max-update", 1, "--no-save", "--lr", 0, "--finetune-from-model", translator[1], "--eval-bleu"]
    flags += ["--eval-bleu-print-samples", "--fixed-validation-seed", 1, "--eval-bleu-args"]

    def hypotheses(search, temperature):
        output = train(data, tmp_path, *flags, search, "--loss-temperature", temperature).output
        return re.findall("example hypothesis: (.*)", output)

    by_the_generator = hypotheses(SAMPLING.replace("{", '{"temperature": 0.5, '), 1)
    assert hypotheses(SAMPLING, 0.5) == by_the_generator != hypotheses(SAMPLING, 1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [BOTH, "--loss-temperature 2 --max-update 4 --adaptive-softmax-cutoff 10,20".split()])
def test_eval_lm_gives_trainings_perplexity(monolingual_data, tmp_path, flags):
    trained = train(monolingual_data, tmp_path, *flags, "--sample-break-mode", "eos", model=LANGUAGE_MODEL)
    (expected,) = trained.series("valid_nll_loss", "valid")
    arguments = ["--path", tmp_path / "checkpoint_last.pt", "--gen-subset", "valid", "--sample-break-mode", "eos"]
    output = run("fairseq-eval-lm", monolingual_data, *arguments, *EVALUATION).output
    assert math.log2(float(re.search(r"Perplexity: ([\d.]+)", output)[1])) == pytest.approx(expected, abs=0.0011)


@pytest.mark.slow
def test_a_classifiers_head_has_it_and_its_token_scores_do_not(tmp_path):
    labelled = write_classification(tmp_path / "data", sizes=(("train", 40), ("valid", 20)))
    train(labelled, tmp_path, *BOTH, criterion="sentence_prediction_xent_w", model=CLASSIFIER)
    model, raw = load(tmp_path / "checkpoint_last.pt"), load(tmp_path / "checkpoint_last.pt", **PLAIN)
    tokens, head = torch.tensor([[4, 5, 2]]), {"classification_head_name": "sentence_classification_head"}
    torch.testing.assert_close(model(tokens, **head)[0], trained_logits(raw(tokens, **head)[0]))
    torch.testing.assert_close(model(tokens)[0], raw(tokens)[0])


@pytest.mark.slow
def test_a_teacher_has_it(translator, data, tmp_path):
    """A temperature of 2 is an output projection of half the size."""
    state = read_plain(translator[1])
    state["cfg"]["criterion"]["loss_softcap"] = None
    torch.save(state, tmp_path / "tempered.pt")
    state["cfg"]["criterion"]["loss_temperature"] = 1.0
    state["model"]["decoder.output_projection.weight"] /= 2
    torch.save(state, tmp_path / "halved.pt")

    def losses(teacher):
        flags = ["--max-update", 2, "--no-save", "--teacher", tmp_path / teacher]
        return train(data, tmp_path, *flags, criterion="label_smoothed_xent_w_with_distillation").series("loss")

    assert losses("tempered.pt") == pytest.approx(losses("halved.pt"), abs=0.0011)


def test_to_stock_refuses(translator, tmp_path, capsys):
    assert main(["to-stock", str(translator[1]), str(tmp_path / "stock.pt")]) == 1
    assert "--loss-temperature 2 --loss-softcap 3, which fairseq alone would leave out" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
