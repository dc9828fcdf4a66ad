import logging
import pathlib
import shutil

import pytest
import torch

import xentw
from tests.support.building import LANGUAGE_MODEL, LSTM, MASKED_LM, assert_same_step, build, logged, step
from tests.support.commands import run
from tests.support.comparing import assert_same_parameters, load_checkpoint
from tests.support.teachers import save_teacher
from tests.support.training import TRANSFORMER, train
from xentw.criterions.label_smoothed_xent_w_with_distillation import (
    LabelSmoothedXentWWithDistillationConfig,
    LabelSmoothedXentWWithDistillationCriterion,
)

DISTILLATION = "label_smoothed_xent_w_with_distillation"
WIDER = [*TRANSFORMER, "--encoder-embed-dim", "24", "--decoder-embed-dim", "24", "--dropout", "0.3"]
ADAPTIVE = [*TRANSFORMER, "--adaptive-softmax-cutoff", "20"]
PAIRS = {  # the student, and the teacher
    "wider": (TRANSFORMER, WIDER),
    "lstm": (TRANSFORMER, LSTM),
    "adaptive teacher": (TRANSFORMER, ADAPTIVE),
    "adaptive student": (ADAPTIVE, WIDER),
    "language model": (LANGUAGE_MODEL, LANGUAGE_MODEL),
    "masked": (MASKED_LM, MASKED_LM),
}


def distillation(task, teacher, **flags):
    flags = {"sentence_avg": False, "label_smoothing": 0.1, "teacher": teacher and str(teacher)} | flags
    cfg = LabelSmoothedXentWWithDistillationConfig(_name=DISTILLATION, **flags)
    return LabelSmoothedXentWWithDistillationCriterion(cfg, task)


@pytest.fixture(scope="module")
def teacher(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "teacher.pt"
    save_teacher(path, data, WIDER, "--decoder-layerdrop", "0.5")
    return path


@pytest.fixture(scope="module")
def task(data):
    return build(data).task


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
        options = {"weight": criterion.class_weight, "position_weight": sample["position_weight"], "ignore_index": 1}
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
    for model in (built.model, criterion.teacher.model):
        model.forward = model.forward  # a `forward` of its own is not asked for the masked positions alone
        assert_same_step(step(criterion, built.model, built.sample), expected)
        del model.forward


@pytest.mark.host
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
    scores = criterion.teacher.scores
    criterion.teacher.scores = lambda *arguments: calls.append(scores(*arguments)) or calls[-1]
    criterion(built.model, built.sample)[0].backward()
    assert isinstance(calls[0], xentw.Projection)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert built.task.sequence_generator is generator
    assert not criterion.state_dict()
    assert not any(module.training for module in criterion.teacher.model.modules())
    assert all(each.grad is None and not each.requires_grad for each in criterion.teacher.model.parameters())


def test_the_teacher_follows_the_students_precision(data, teacher):
    built = build(data)
    full = distillation(built.task, teacher)(built.model, built.sample)[0]
    criterion = distillation(built.task, teacher).bfloat16()
    half = criterion(built.model.bfloat16(), built.sample)[0]
    assert {parameter.dtype for parameter in criterion.teacher.model.parameters()} == {torch.bfloat16}
    assert half.item() == pytest.approx(full.item(), rel=0.02)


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


def teacher_with_dictionary(data, folder, language, edit):
    shutil.copytree(data, folder / "data")
    dictionary = folder / f"data/dict.{language}.txt"
    dictionary.write_text("\n".join(edit(dictionary.read_text().splitlines())) + "\n")
    save_teacher(folder / "teacher.pt", folder / "data", TRANSFORMER)
    return folder / "teacher.pt"


@pytest.mark.host
@pytest.mark.parametrize(
    ("language", "edit", "message"),
    [
        ("tgt", lambda lines: [lines[1], lines[0], *lines[2:]], "target dictionary.*entry 4 is 't1'.*is 't0'"),
        ("src", lambda lines: [*lines, "new 1"], r"source dictionary.*has \d+ entries, and the student's has \d+"),
    ],
)
def test_another_dictionary_is_refused(data, task, tmp_path, language, edit, message):
    with pytest.raises(ValueError, match=message):
        distillation(task, teacher_with_dictionary(data, tmp_path, language, edit))


@pytest.mark.parametrize("extra", [[], ["new 1"]])
def test_without_the_teachers_folder_the_sizes_are_still_checked(data, task, tmp_path, caplog, extra):
    path = teacher_with_dictionary(data, tmp_path, "tgt", lambda lines: lines + extra)
    shutil.rmtree(tmp_path / "data")
    if extra:
        with pytest.raises(ValueError, match=r"does not fit.*size mismatch for decoder\.embed_tokens"):
            distillation(task, path)
    else:
        distillation(task, path)
    assert "only the sizes of its dictionaries are checked" in caplog.text


def test_with_one_dictionary_for_all_another_direction_warns_and_a_language_model_stops(data, tmp_path, caplog):
    joined = shutil.copytree(data, tmp_path / "joined")
    for name in ("dict.txt", "dict.src.txt"):
        shutil.copy(joined / "dict.tgt.txt", joined / name)
    built = build(joined)
    save_teacher(tmp_path / "reverse.pt", joined, TRANSFORMER, "-s", "tgt", "-t", "src")
    with caplog.at_level(logging.WARNING):
        distillation(built.task, tmp_path / "reverse.pt")
    assert "translates tgt to src, but the student src to tgt" in caplog.text
    save_teacher(tmp_path / "lm.pt", joined, LANGUAGE_MODEL)
    with pytest.raises(RuntimeError, match="has a decoder alone, but the student has an encoder and a decoder"):
        distillation(built.task, tmp_path / "lm.pt")(built.model, built.sample)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["text", "cut short", "bare weights", "an object"])
def test_a_file_that_is_no_safe_checkpoint_is_refused(task, tmp_path, teacher, monkeypatch, kind):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # the default before torch 2.6
    path, state = tmp_path / "teacher.pt", load_checkpoint(teacher.parent, teacher.name)
    if kind in ("text", "cut short"):
        path.write_bytes(b"t0 1\n" if kind == "text" else teacher.read_bytes()[:2000])
    else:
        torch.save(state["model"] if kind == "bare weights" else state | {"note": pathlib.PurePosixPath("a")}, path)
    with pytest.raises(ValueError, match=r"--teacher .* is not a fairseq checkpoint that loads safely"):
        distillation(task, path)


@pytest.mark.parametrize(
    ("path", "flags", "message"),
    [
        (None, {}, "needs --teacher"),
        ("absent.pt", {}, "--teacher absent.pt: no such file"),
        ("absent.pt", {"distillation_alpha": 1.5}, "--distillation-alpha must be in"),
        ("absent.pt", {"distillation_temperature": 0}, "--distillation-temperature must be"),
        ("absent.pt", {"distillation_divergence": "rdrop"}, "--distillation-divergence must be"),
    ],
)
def test_bad_flags_are_refused(task, path, flags, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        distillation(task, path, **flags)
