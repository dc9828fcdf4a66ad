"""The criterion with a live teacher."""

import copy
import shutil

import pytest
import torch

import xentw
from tests.support.building import LANGUAGE_MODEL, LSTM, MASKED_LM, assert_same_step, build, logged, step
from tests.support.commands import run
from tests.support.comparing import assert_same_parameters, load_checkpoint
from tests.support.teachers import DISTILLATION, WIDER, distillation, opened, save_teacher, teach
from tests.support.training import TRANSFORMER, train
from xentw.criterions.teachers.checkpoint import _digest

ADAPTIVE = [*TRANSFORMER, "--adaptive-softmax-cutoff", "20"]
PAIRS = {  # the student, and the teacher
    "wider": (TRANSFORMER, WIDER),
    "lstm": (TRANSFORMER, LSTM),
    "adaptive teacher": (TRANSFORMER, ADAPTIVE),
    "adaptive student": (ADAPTIVE, WIDER),
    "language model": (LANGUAGE_MODEL, LANGUAGE_MODEL),
    "masked": (MASKED_LM, MASKED_LM),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_a_weighted_step_equals_the_function_on_both_models_outputs(data, monolingual_data, tmp_path, pair):
    student, architecture = PAIRS[pair]
    data = monolingual_data if "--task" in student else data
    teacher = save_teacher(tmp_path / "teacher.pt", data, architecture)
    built = build(data, model=student)
    sample = built.sample | {"position_weight": torch.rand(built.sample["target"].shape)}
    flags = {"distillation_alpha": 0.7, "distillation_temperature": 2.0, "distillation_divergence": "reverse_kl"}
    criterion = distillation(built.task, tmp_path / "teacher.pt", class_weight_scheme="inverse_sqrt", **flags)

    def by_hand(model, sample):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):  # for adaptive softmax
            sides = [each.get_normalized_probs(each(**sample["net_input"]), True) for each in (model, teacher)]
        options = {
            "weight": criterion.xentw.weighting.class_weight,
            "position_weight": sample["position_weight"],
            "ignore_index": 1,
        }
        options |= {"alpha": 0.7, "distillation_temperature": 2, "divergence": "reverse_kl", "label_smoothing": 0.1}
        loss = xentw.distillation_loss(
            *sides, sample["target"], dim=-1, reduction="sum", backend="reference", **options
        )
        return loss, None, None

    found = step(criterion, built.model, sample)
    assert_same_step(found, step(by_hand, built.model, sample))
    log = logged(criterion, [found[2]])
    assert log["loss"] == pytest.approx(0.3 * log["xent_loss"] + 0.7 * log["distillation_loss"], abs=0.002)
    assert log["distillation_loss"] > 0.01


def test_only_one_of_two_masked_language_models_may_score_every_position(monolingual_data, tmp_path):
    save_teacher(tmp_path / "teacher.pt", monolingual_data, MASKED_LM)
    built = build(monolingual_data, model=MASKED_LM)
    criterion = distillation(built.task, tmp_path / "teacher.pt")
    expected = step(criterion, built.model, built.sample)
    for model in (built.model, criterion.xentw_teacher.members[0].model):
        model.forward = model.forward  # a `forward` of its own is not asked for the masked positions alone
        assert_same_step(step(criterion, built.model, built.sample), expected)
        del model.forward


@pytest.mark.slow
def test_with_alpha_0_a_run_equals_the_main_criterions(data, tmp_path, teacher):
    flags = ["--max-update", "8", "--label-smoothing", "0.1", "--dropout", "0.3", "--optimizer", "sgd", "--lr", "0.2"]
    plain = train(data, tmp_path / "plain", *flags)
    taught = ["--teacher", teacher, "--distillation-alpha", "0"]
    ours = train(data, tmp_path / "ours", *flags, *taught, criterion=DISTILLATION)
    assert len(ours.series("loss")) == 8
    for key in ("loss", "nll_loss", "gnorm"):
        assert ours.series(key) == pytest.approx(plain.series(key), abs=0.0011)
    assert_same_parameters(tmp_path / "ours", tmp_path / "plain", atol=1e-5)


def test_the_teacher_is_frozen_fused_and_leaves_the_student_alone(data, teacher):
    built = build(data, "--eval-bleu")
    generator, random_state = built.task.sequence_generator, torch.get_rng_state()
    criterion = distillation(built.task, teacher).train()
    calls = []
    scores = criterion.xentw_teacher.scores
    criterion.xentw_teacher.scores = lambda *arguments, **options: (
        calls.append(scores(*arguments, **options)) or calls[-1]
    )
    criterion(built.model, built.sample)[0].backward()
    assert isinstance(calls[0], xentw.Projection)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert built.task.sequence_generator is generator
    assert not criterion.state_dict()
    assert not any(module.training for module in criterion.xentw_teacher.members[0].model.modules())
    assert not any(each.requires_grad for each in criterion.xentw_teacher.members[0].model.parameters())


def test_the_teacher_follows_the_students_precision(student, teacher):
    full = distillation(student.task, teacher)(student.model, student.sample)[0]
    criterion = distillation(student.task, teacher).bfloat16()
    half = criterion(copy.deepcopy(student.model).bfloat16(), student.sample)[0]
    assert {parameter.dtype for parameter in criterion.xentw_teacher.members[0].model.parameters()} == {torch.bfloat16}
    assert half.item() == pytest.approx(full.item(), rel=0.02)


def one_position(student, teacher, rows, **flags):
    """The divergence that the criterion logs where the student's logits are 1, 0, -1, and each teacher's a row."""

    def always(model, row):
        head = torch.nn.Linear(model.decoder.output_embed_dim, len(student.task.target_dictionary))
        head.weight.data.zero_()
        head.bias.data.fill_(-60)[4:7] = torch.tensor(row)
        model.decoder.output_projection = head

    criterion = distillation(student.task, ":".join([str(teacher)] * len(rows)), **flags)
    for member, row in zip(criterion.xentw_teacher.members, rows, strict=True):
        always(member.model, row)
    model = copy.deepcopy(student.model)
    always(model, [1.0, 0, -1])
    log = criterion(model, student.sample).logging_output
    return log["distillation_loss"].item() / log["sample_size"]


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        ([[0.0, 2, 1], [2.0, 0, 0]], {}, 0.110296),
        ([[0.0, 2, 1]], {"distillation_divergence": "jsd"}, 0.192842),
        ([[0.0, 2, 1]], {"distillation_divergence": "jsd", "distillation_jsd_beta": 0.1}, 0.065748),
    ],
)
def test_known_values_of_an_ensemble_and_of_jensen_shannon(student, teacher, rows, flags, expected):
    assert one_position(student, teacher, rows, **flags) == pytest.approx(expected, abs=2e-6)


def test_an_ensembles_digest_ignores_its_order_and_one_models_is_that_of_earlier_releases(student, teacher, ensemble):
    backwards = ":".join(reversed(ensemble.split(":")))
    one, two, turned = (opened(student.task, each).digest for each in (teacher, ensemble, backwards))
    assert one != two == turned
    assert one == _digest(load_checkpoint(teacher.parent, teacher.name)["model"])
    known = {"b": torch.ones(2), "a": torch.tensor(3)}
    assert _digest(known) == "9fedde15d8631952c95aaf4ce1a9ac57999a9621ad3baa5e78c33a9546a6d83c"


@pytest.mark.slow
def test_a_teacher_teaches_the_distribution_that_it_was_trained_to_give(student, data, tmp_path):
    flags = ["--loss-temperature", "2", "--loss-softcap", "1.5", "--max-update", "1", "--disable-validation"]
    train(data, tmp_path, *flags)
    raw = build(data).model.eval()
    raw.load_state_dict(load_checkpoint(tmp_path)["model"])
    sample = student.sample
    with torch.no_grad():
        taught = (1.5 * torch.tanh(raw(**sample["net_input"])[0] / 1.5) / 2).log_softmax(-1)
        own = student.model(**sample["net_input"])[0].log_softmax(-1)
    expected = (taught.exp() * (taught - own)).sum(-1)[sample["target"] != 1].sum()

    live = tmp_path / "checkpoint_last.pt"
    for teacher in (live, teach(data, live, tmp_path / "saved")):
        log = distillation(student.task, teacher)(student.model, sample).logging_output
        assert log["distillation_loss"].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
def test_a_trained_teacher_may_move_change_and_go(data, tmp_path, teacher):
    train(data, tmp_path / "first", "--max-update", "1", "--eval-bleu", "--eval-bleu-args", '{"max_len_b": 2}')
    shutil.copy(tmp_path / "first/checkpoint_last.pt", tmp_path / "moved.pt")
    shutil.copy(teacher, tmp_path / "other.pt")
    warned = []
    for updates, name in enumerate(("first/checkpoint_last.pt", "moved.pt", "other.pt"), 1):
        flags = ["--max-update", updates, "--teacher", tmp_path / name]
        result = train(data, tmp_path / "student", *flags, criterion=DISTILLATION)
        assert result.series("num_updates") == [updates]
        warned.append("the teacher changed since" in result.output)
    assert warned == [False, False, True]
    state = load_checkpoint(tmp_path / "student")
    assert state["criterion"] is None
    assert state["model"].keys() == load_checkpoint(tmp_path / "first")["model"].keys()

    student = [data, "--path", tmp_path / "student/checkpoint_last.pt", "--batch-size", 8, "--num-workers", 0]
    validated = run("fairseq-validate", *student, "--task", "translation", "--log-format", "json")
    assert validated.series("valid_loss", "valid") == pytest.approx(result.series("valid_loss", "valid"), abs=0.0011)
    (tmp_path / "other.pt").unlink()
    assert run("fairseq-generate", *student, "--max-len-b", 3).output.count("\nH-") == 20


def test_a_live_teacher_is_refused_beside_a_sampled_gradient(student, teacher):
    with pytest.raises(ValueError, match=r"--gradient-samples cannot serve a live teacher.*xentw teach"):
        distillation(student.task, teacher, gradient_samples=8)


@pytest.mark.parametrize(
    ("path", "flags", "message"),
    [
        (None, {}, "needs --teacher"),
        ("absent.pt", {}, "--teacher absent.pt: no such file"),
        ("absent.pt", {"distillation_alpha": 1.5}, "--distillation-alpha must be in"),
        ("absent.pt", {"distillation_temperature": 0}, "--distillation-temperature must be"),
        ("absent.pt", {"distillation_divergence": "rdrop"}, "--distillation-divergence must be"),
        ("absent.pt", {"distillation_divergence": "jsd", "distillation_jsd_beta": 1}, "beta must be above 0 and below"),
        ("absent.pt", {"distillation_jsd_beta": 0.1}, "does nothing without --distillation-divergence jsd"),
        ("absent.pt:", {}, "has an empty name"),
        (".", {}, "it has no teacher.json"),
        (".", {"teacher_data": "."}, "--teacher-data does nothing beside a saved teacher"),
    ],
)
def test_bad_flags_are_refused(student, path, flags, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        distillation(student.task, path, **flags)
