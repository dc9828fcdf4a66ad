"""No criterion ignores a field of its config, and each takes the configs of the first release."""

import dataclasses
import logging
import shutil

import pytest
import torch
from fairseq import tasks
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from omegaconf import OmegaConf

import xentw.plugin  # noqa: F401
from tests.support.building import JOINT, build, logged
from tests.support.classification import CLASSIFIER, write_classification
from tests.support.teachers import save_teacher
from tests.support.training import TRANSFORMER

CLASSIFYING = "sentence_prediction_xent_w"
# The `_with_` criterions have the main one's fields, so each is tried with that of its own term.
NAMED = {
    "label_smoothed_xent_w_with_alignment": "alignment_lambda",
    "label_smoothed_xent_w_with_ctc": "ctc_weight",
    "label_smoothed_xent_w_with_distillation": "teacher",
    "label_smoothed_xent_w_with_rdrop": "rdrop_alpha",
}
FIELDS = [
    (name, field.name)
    for name, criterion in CRITERION_REGISTRY.items()
    if criterion.__module__.startswith("xentw.")
    for field in dataclasses.fields(CRITERION_DATACLASS_REGISTRY[name])
    if field.name != "_name" and field.name == NAMED.get(name, field.name)
]
TAUGHT = {"teacher": "teacher.pt"}
SCHEME = {"class_weight_scheme": "inverse_sqrt"}
# For each field: what it must change, another value, and the flags that it needs in order to matter.
CASES = {
    "label_smoothing": ("gradient", 0.3, {}),
    "smoothing_convention": ("gradient", "weighted", SCHEME),
    "smoothing_prior": ("gradient", "unigram", {}),
    "class_weights": ("gradient", "weights.txt", {}),
    "class_weight_scheme": ("gradient", "inverse", {}),
    "class_weight_param": ("gradient", 0.9, {"class_weight_scheme": "effective_number"}),
    "class_counts": ("gradient", "dictionary", SCHEME),
    "corpus_weights": ("gradient", "train=2", {}),
    "normalize_by": ("gradient", "weights", {"class_weights": "weights.txt"}),
    "loss_temperature": ("gradient", 2.0, {}),
    "loss_softcap": ("gradient", 0.01, {}),
    "focal_gamma": ("gradient", 2.0, {}),
    "z_loss": ("gradient", 0.1, {}),
    "loss_backend": ("log", "reference", {}),
    "ignore_prefix_size": ("gradient", 1, {}),
    "report_accuracy": ("metrics", True, {}),
    "report_frequency_bands": ("metrics", True, {}),
    "report_median_ppl": ("metrics", True, {}),
    "fuse_projection": ("log", "off", {}),
    "recompute_logits": ("log", True, {}),
    "gradient_samples": ("gradient", 2, {}),
    "sentence_avg": ("gradient", True, {}),
    "alignment_lambda": ("gradient", 2.0, {}),
    "teacher": ("gradient", "other.pt", TAUGHT),
    "teacher_data": ("gradient", "absent", TAUGHT),
    "distillation_jsd_beta": ("gradient", 0.1, TAUGHT | {"distillation_divergence": "jsd"}),
    "distillation_alpha": ("gradient", 0.9, TAUGHT),
    "distillation_temperature": ("gradient", 4.0, TAUGHT),
    "distillation_divergence": ("gradient", "reverse_kl", TAUGHT),
    "ctc_weight": ("gradient", 0.3, {}),
    "rdrop_alpha": ("gradient", 9.0, {}),
    "train_subset": ("gradient", "absent", SCHEME),
    "classification_head_name": ("gradient", "other", {}),
    "regression_target": ("gradient", True, {}),
}
# Where the other value is an error instead, and what that names.
REFUSED = {
    ("label_smoothed_xent_w", "teacher_data"): "--teacher-data absent",
    (CLASSIFYING, "regression_target"): "--regression-target",
    (CLASSIFYING, "train_subset"): "absent",
}
RELEASED = (
    "label_smoothing smoothing_convention smoothing_prior class_weights class_weight_scheme class_weight_param"
    " normalize_by loss_temperature focal_gamma z_loss loss_backend ignore_prefix_size report_accuracy"
    " report_frequency_bands report_median_ppl fuse_projection sentence_avg alignment_lambda classification_head_name"
    " regression_target train_subset"
).split()


@pytest.fixture(scope="module")
def setting_of(linked, tmp_path_factory):
    labelled = write_classification(tmp_path_factory.mktemp("labelled"), sizes=(("train", 40), ("valid", 20)))
    classifier = build(labelled, model=CLASSIFIER, stock=["--criterion", "sentence_prediction"])
    classifier.model.register_classification_head("other", num_classes=2)
    translator = build(linked, "--dropout", "0.1", model=JOINT)
    return lambda name: classifier if name == CLASSIFYING else translator


def config(name, **flags):
    config_class = CRITERION_DATACLASS_REGISTRY[name]
    given = {"label_smoothing": 0.1, "sentence_avg": False, "train_subset": "train"} | flags
    return config_class(_name=name, **{key: value for key, value in given.items() if hasattr(config_class, key)})


@pytest.fixture(scope="module")
def teachers(linked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    for seed, name in enumerate(("teacher.pt", "other.pt")):
        save_teacher(folder / name, linked, TRANSFORMER, seed=seed)
    return folder


@pytest.fixture
def observe(setting_of, teachers, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(teachers, tmp_path, dirs_exist_ok=True))
    caplog.set_level(logging.INFO, "xentw")

    def one_step(name, cfg):
        (tmp_path / "weights.txt").write_text("spam 3\n" if name == CLASSIFYING else "t0 3\n")
        built = setting_of(name)
        task = tasks.setup_task(built.cfg.task)
        caplog.clear()
        criterion = task.build_criterion(cfg)
        task.load_dataset("train")
        dataset = task.dataset("train")
        sample = dataset.collater([dataset[index] for index in range(min(len(dataset), 40))])
        built.model.zero_grad()
        torch.manual_seed(0)
        loss, sample_size, output = criterion(built.model, sample)
        (loss / sample_size).backward()
        gradient = torch.cat(
            [(0 * each if each.grad is None else each.grad).flatten() for each in built.model.parameters()]
        )
        return {"gradient": gradient, "metrics": logged(criterion, [output]), "log": caplog.messages}

    return one_step


@pytest.mark.parametrize(("name", "field"), FIELDS)
def test_every_field_changes_the_gradient_or_the_log(observe, name, field):
    changes, value, needed = CASES[field]
    changed = OmegaConf.structured(config(name, **needed | {field: value}))
    if (name, field) in REFUSED:
        with pytest.raises((ValueError, FileNotFoundError), match=REFUSED[name, field]):
            observe(name, changed)
        return
    before, after = (observe(name, cfg)[changes] for cfg in (OmegaConf.structured(config(name, **needed)), changed))
    if changes == "gradient":
        assert (before - after).norm() > 1e-3 * before.norm()
    else:
        assert before != after


@pytest.mark.host
@pytest.mark.parametrize("name", ["label_smoothed_xent_w", "label_smoothed_xent_w_with_alignment", CLASSIFYING])
def test_a_checkpoints_config_may_lack_the_newer_fields(observe, name):
    whole = dataclasses.asdict(config(name, focal_gamma=1.0))
    saved = {key: value for key, value in whole.items() if key in ("_name", *RELEASED)}
    assert len(saved) < len(whole)
    found, expected = (observe(name, OmegaConf.create(fields))["gradient"] for fields in (saved, whole))
    assert torch.equal(found, expected)
