"""A teacher that reads other tokens, languages or tags than the student stops the run before its first update."""

import os
import shutil

import pytest

from tests.support.building import LANGUAGE_MODEL, build
from tests.support.teachers import DISTILLATION, distillation, save_teacher, teach, with_options
from tests.support.training import TRANSFORMER, train

ASKS_FOR_THE_FOLDER = "Name the data folder that it was trained on with --teacher-data"
MULTILINGUAL = "--task translation_multi_simple_epoch --langs en,de,fr --lang-pairs en-de,en-fr".split()


def swap_two_tokens(dictionary):
    first, second, *others = dictionary.read_text().splitlines(keepends=True)
    dictionary.write_text("".join([second, first, *others]))


def refusal(data, save_dir, *flags, **options):
    result = train(data, save_dir, "--max-update", 1, *flags, criterion=DISTILLATION, check=False, **options)
    assert result.returncode
    assert not result.records("train_inner")
    assert not list(save_dir.glob("*.pt"))
    return result.output


@pytest.mark.host
@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(("language", "side"), [("tgt", "target"), ("src", "source")])
def test_the_same_tokens_in_another_order_are_refused(data, student, tmp_path, language, side, stock):
    theirs = shutil.copytree(data, tmp_path / "data")
    swap_two_tokens(theirs / f"dict.{language}.txt")
    save_teacher(tmp_path / "teacher.pt", theirs, TRANSFORMER, stock=stock)
    with pytest.raises(ValueError, match=f"another {side} dictionary.*--srcdict and --tgtdict"):
        distillation(student.task, tmp_path / "teacher.pt")


@pytest.mark.host
def test_a_relative_data_folder_is_not_taken_for_the_students(data, student, tmp_path, monkeypatch):
    theirs = shutil.copytree(data, tmp_path / "elsewhere/data-bin")
    swap_two_tokens(theirs / "dict.tgt.txt")
    shutil.copytree(data, tmp_path / "data-bin")
    monkeypatch.chdir(theirs.parent)
    teacher = tmp_path / "teacher.pt"
    save_teacher(teacher, "data-bin", TRANSFORMER, stock=True)
    monkeypatch.chdir(tmp_path)

    output = refusal("data-bin", tmp_path / "run", "--teacher", teacher)
    assert f"data-bin is a relative path, which may mean another place here. {ASKS_FOR_THE_FOLDER}" in output
    with pytest.raises(RuntimeError, match=ASKS_FOR_THE_FOLDER):
        distillation(student.task, teacher)(student.model, student.sample)
    with pytest.raises(ValueError, match=ASKS_FOR_THE_FOLDER):
        teach("data-bin", teacher, tmp_path / "saved")
    with pytest.raises(ValueError, match="another target dictionary"):
        distillation(student.task, teacher, teacher_data=str(theirs))
    with pytest.raises(ValueError, match="--teacher-data absent is not a folder"):
        distillation(student.task, teacher, teacher_data="absent")


def test_a_stock_teachers_folder_counts_only_while_nothing_has_moved_or_changed(data, student, tmp_path):
    theirs = shutil.copytree(data, tmp_path / "data")
    link = tmp_path / "link"
    link.symlink_to(theirs)
    teacher = tmp_path / "teacher.pt"
    save_teacher(teacher, link, TRANSFORMER, stock=True)

    def doubt(path=teacher, **flags):
        return distillation(student.task, path, **flags).teacher.doubt

    assert doubt() is None
    (tmp_path / "copy").mkdir()
    assert "has been moved from" in doubt(shutil.copy(teacher, tmp_path / "copy"))
    link.unlink()
    assert "link is gone" in doubt()
    link.symlink_to(theirs)
    assert "has been written since" in doubt()
    os.utime(teacher)
    assert doubt() is None
    shutil.copy2(data / "dict.tgt.txt", theirs)
    assert "dict.tgt.txt has been written since" in doubt()
    assert doubt(teacher_data=str(theirs)) is None


def test_a_teacher_with_digests_needs_no_folder(data, student, teacher, tmp_path):
    moved = with_options(teacher, tmp_path / "teacher.pt", "task", data="gone")
    assert distillation(student.task, moved).teacher.doubt is None


@pytest.mark.slow
@pytest.mark.host
def test_a_run_resumes_with_its_own_teacher_without_being_told_the_folder_again(data, tmp_path, monkeypatch):
    """As a run does that began before there was --teacher-data."""
    monkeypatch.chdir(data.parent)
    for seed, name in enumerate(("own.pt", "other.pt")):
        save_teacher(tmp_path / name, data.name, TRANSFORMER, stock=True, seed=seed)
    own = ["--teacher", tmp_path / "own.pt"]
    train(data, tmp_path / "run", *own, "--teacher-data", data, "--max-update", 1, criterion=DISTILLATION)
    start = ["--restore-file", tmp_path / "run/checkpoint_last.pt", "--max-update", 2]
    assert train(data, tmp_path / "on", *own, *start, criterion=DISTILLATION).series("num_updates") == [2]
    assert ASKS_FOR_THE_FOLDER in refusal(data, tmp_path / "other", "--teacher", tmp_path / "other.pt", *start)
    assert ASKS_FOR_THE_FOLDER in refusal(data, tmp_path / "anew", *own, *start, "--reset-optimizer")


@pytest.mark.host
def test_a_direction_that_fairseq_inferred_is_compared(data, tmp_path):
    joined = shutil.copytree(data, tmp_path / "joined")
    shutil.copy(joined / "dict.tgt.txt", joined / "dict.src.txt")
    train(joined, tmp_path, "--max-update", 1, "--disable-validation")
    save_teacher(tmp_path / "stock.pt", joined, TRANSFORMER, stock=True)
    backwards = build(joined, "-s", "tgt", "-t", "src").task
    for name in ("checkpoint_last.pt", "stock.pt"):
        with pytest.raises(ValueError, match="it translates src-tgt, but not the student's tgt-src"):
            distillation(backwards, tmp_path / name)


@pytest.mark.host
def test_language_tags_and_pairs_are_compared(languages, tmp_path):
    data, teacher = languages / "pairs", tmp_path / "teacher.pt"
    save_teacher(teacher, data, TRANSFORMER, *MULTILINGUAL, "--encoder-langtok", "tgt", stock=True)

    def meet(*flags):
        return distillation(build(data, *MULTILINGUAL, *flags).task, teacher).teacher

    assert meet("--encoder-langtok", "tgt", "--lang-pairs", "en-fr").doubt is None
    with pytest.raises(ValueError, match="with --encoder-langtok tgt, and the student with --encoder-langtok src"):
        meet("--encoder-langtok", "src")
    with pytest.raises(ValueError, match="the student with --encoder-langtok tgt --decoder-langtok"):
        meet("--langtoks", "{'main': ('tgt', 'tgt')}")
    with pytest.raises(ValueError, match="translates en-de, en-fr, but not the student's de-en"):
        meet("--encoder-langtok", "tgt", "--lang-pairs", "en-de,de-en")


def test_a_language_model_does_not_teach_translation(languages, tmp_path):
    teacher = tmp_path / "lm.pt"
    save_teacher(teacher, languages / "text", LANGUAGE_MODEL)
    pair = ["-s", "en", "-t", "de"]
    with pytest.raises(ValueError, match="it is a language model, and the student is a translation model"):
        distillation(build(languages / "pairs", *pair).task, teacher)
    with pytest.raises(ValueError, match="only translation models can be saved"):
        teach(languages / "pairs", teacher, tmp_path / "saved")
    with_options(teacher, teacher, "task", _name="a_task_of_ones_own")
    output = refusal(languages / "pairs", tmp_path / "run", *pair, "--teacher", teacher)
    assert "has a decoder alone, but the student has an encoder and a decoder" in output


@pytest.mark.slow
@pytest.mark.host
def test_sentences_that_are_too_long_for_the_teacher_stop_the_run_unless_the_student_leaves_them_out(data, tmp_path):
    teacher = tmp_path / "teacher.pt"
    save_teacher(teacher, data, TRANSFORMER, "--max-target-positions", 7, "--decoder-learned-pos")
    remedy = "--max-source-positions 1024 --max-target-positions 7"
    for path in (teacher, teach(data, teacher, tmp_path / "saved")):
        assert f"too long for it: give the student {remedy}" in refusal(data, tmp_path / "no", "--teacher", path)
        flags = [*remedy.split(), "--skip-invalid-size-inputs-valid-test", "--max-epoch", 1, "--no-save"]
        assert train(data, tmp_path / "yes", "--teacher", path, *flags, criterion=DISTILLATION).records("valid")
