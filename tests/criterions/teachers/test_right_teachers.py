"""A teacher that reads other tokens, languages or tags than the student stops the run before its first update."""

import shutil

import pytest
import torch

from tests.support.building import LANGUAGE_MODEL, build
from tests.support.teachers import ASKS_FOR_THE_FOLDER, meet, opened, save_teacher, teach, with_options
from tests.support.training import TRANSFORMER, train

MULTILINGUAL = "--task translation_multi_simple_epoch --langs en,de,fr --lang-pairs en-de,en-fr".split()


def swap_two_tokens(dictionary):
    first, second, *others = dictionary.read_text().splitlines(keepends=True)
    dictionary.write_text("".join([second, first, *others]))


@pytest.mark.host
@pytest.mark.parametrize(("language", "side", "stock"), [("tgt", "target", True), ("src", "source", False)])
def test_the_same_tokens_in_another_order_are_refused(data, student, tmp_path, language, side, stock):
    theirs = shutil.copytree(data, tmp_path / "data")
    swap_two_tokens(theirs / f"dict.{language}.txt")
    save_teacher(tmp_path / "teacher.pt", theirs, TRANSFORMER, stock=stock)
    with pytest.raises(ValueError, match=f"another {side} dictionary.*--srcdict and --tgtdict"):
        opened(student.task, tmp_path / "teacher.pt", str(theirs))


def test_a_teacher_without_digests_needs_its_folder_named_even_if_that_has_not_moved(data, student, tmp_path):
    teacher = tmp_path / "teacher.pt"
    save_teacher(teacher, data, TRANSFORMER, stock=True)
    with pytest.raises(ValueError, match=f"does not identify its dictionaries. {ASKS_FOR_THE_FOLDER}"):
        opened(student.task, teacher)
    with pytest.raises(ValueError, match=ASKS_FOR_THE_FOLDER):
        teach(data, teacher, tmp_path / "saved")
    with pytest.raises(ValueError, match="--teacher-data absent is not a folder"):
        opened(student.task, teacher, "absent")
    with pytest.raises(ValueError, match=f"cannot be set up in {tmp_path}"):
        opened(student.task, teacher, str(tmp_path))
    assert opened(student.task, teacher, str(data)).is_live


def test_a_teacher_with_digests_needs_no_folder(student, teacher, tmp_path):
    moved = with_options(teacher, tmp_path / "teacher.pt", "task", data="gone")
    assert opened(student.task, moved).digest == opened(student.task, teacher).digest


@pytest.mark.slow
@pytest.mark.host
def test_a_direction_that_fairseq_inferred_is_compared(data, tmp_path):
    joined = shutil.copytree(data, tmp_path / "joined")
    shutil.copy(joined / "dict.tgt.txt", joined / "dict.src.txt")
    train(joined, tmp_path, "--max-update", 1, "--disable-validation")
    save_teacher(tmp_path / "stock.pt", joined, TRANSFORMER, stock=True)
    backwards = build(joined, "-s", "tgt", "-t", "src").task
    for name in ("checkpoint_last.pt", "stock.pt"):
        with pytest.raises(ValueError, match="it translates src-tgt, but not the student's tgt-src"):
            opened(backwards, tmp_path / name, str(joined))


@pytest.mark.host
def test_language_tags_and_pairs_are_compared(languages, tmp_path):
    data, teacher = languages / "pairs", tmp_path / "teacher.pt"
    save_teacher(teacher, data, TRANSFORMER, *MULTILINGUAL, "--encoder-langtok", "tgt", stock=True)

    def teach_live(*flags):
        return opened(build(data, *MULTILINGUAL, *flags).task, teacher, str(data))

    teach_live("--encoder-langtok", "tgt", "--lang-pairs", "en-fr")
    with pytest.raises(ValueError, match="with --encoder-langtok tgt, and the student with --encoder-langtok src"):
        teach_live("--encoder-langtok", "src")
    with pytest.raises(ValueError, match="the student with --encoder-langtok tgt --decoder-langtok"):
        teach_live("--langtoks", "{'main': ('tgt', 'tgt')}")
    with pytest.raises(ValueError, match="translates en-de, en-fr, but not the student's de-en"):
        teach_live("--encoder-langtok", "tgt", "--lang-pairs", "en-de,de-en")


@pytest.mark.host
@pytest.mark.parametrize(
    "langs", [[], pytest.param(["--langs", "fr,en,de"], marks=pytest.mark.slow)], ids=["inferred", "listed"]
)
def test_a_teacher_of_more_languages_gives_its_own_scores_for_the_students_tokens(languages, tmp_path, langs):
    """Without --langs, the student has no tag for German, and so other numbers for the other tags."""
    data, path = languages / "pairs", tmp_path / "teacher.pt"
    tags = "--task translation_multi_simple_epoch --encoder-langtok tgt --decoder-langtok".split()
    model = save_teacher(path, data, TRANSFORMER, *tags, *langs, "--lang-pairs", "en-de,en-fr")
    theirs = build(data, *tags, "--langs", "fr,en,de" if langs else "de,en,fr", "--lang-pairs", "en-fr")
    ours = build(data, *tags, "--lang-pairs", "en-fr")
    shared = [theirs.task.target_dictionary.index(token) for token in ours.task.target_dictionary.symbols]
    assert len(shared) == len(theirs.task.target_dictionary) - 1
    expected = model(**theirs.sample["net_input"])[0][..., shared].log_softmax(-1)
    kept = ours.sample["target"] != 1

    live = opened(ours.task, path).scores(ours.sample, ours.model, fuse=False)
    torch.testing.assert_close(live.log_softmax(-1)[kept], expected[kept])
    folder = teach(data, path, tmp_path / "saved", "--lang-pairs", "en-fr", "--langs", "en,fr", top_k=3)
    saved = opened(ours.task, folder).scores(ours.sample, ours.model, fuse=False)
    torch.testing.assert_close(saved.log_probs[kept], expected.topk(3).values[kept])
    with pytest.raises(ValueError, match="give the student and `xentw teach` the same --lang-pairs and --langs"):
        opened(theirs.task, folder)


def test_a_language_model_does_not_teach_translation(languages, tmp_path):
    teacher = tmp_path / "lm.pt"
    save_teacher(teacher, languages / "text", LANGUAGE_MODEL)
    built = build(languages / "pairs", "-s", "en", "-t", "de")
    with pytest.raises(ValueError, match="it is a language model, and the student is a translation model"):
        opened(built.task, teacher)
    with pytest.raises(ValueError, match="not for language_modeling: use it live"):
        teach(languages / "pairs", teacher, tmp_path / "saved")


def test_a_model_of_an_unknown_task_is_compared_by_its_parts(languages, tmp_path):
    teacher = tmp_path / "lm.pt"
    save_teacher(teacher, languages / "text", LANGUAGE_MODEL)
    with_options(teacher, teacher, "task", _name="a_task_of_ones_own")
    built = build(languages / "pairs", "-s", "en", "-t", "de")
    with pytest.raises(ValueError, match="has a decoder alone, but the student has an encoder and a decoder"):
        meet(opened(built.task, teacher), built, "valid")


def test_sentences_that_are_too_long_for_the_teacher_are_refused_unless_the_student_leaves_them_out(
    data, student, tmp_path
):
    teacher = tmp_path / "teacher.pt"
    save_teacher(teacher, data, TRANSFORMER, "--max-target-positions", 7, "--decoder-learned-pos")
    remedy = "--max-source-positions 1024 --max-target-positions 7"
    shorter = build(data, *remedy.split())
    for path in (teacher, teach(data, teacher, tmp_path / "saved")):
        with pytest.raises(ValueError, match=f"too long.*: give the student {remedy}"):
            meet(opened(student.task, path), student, "train")
        meet(opened(shorter.task, path), shorter, "train", "valid")


def test_blocks_that_are_too_long_for_a_language_model_are_refused(monolingual_data, tmp_path):
    save_teacher(tmp_path / "lm.pt", monolingual_data, LANGUAGE_MODEL, "--tokens-per-sample", 8)
    built = build(monolingual_data, model=LANGUAGE_MODEL)
    with pytest.raises(ValueError, match=r"too long for it: .*--tokens-per-sample .* at most 8"):
        meet(opened(built.task, tmp_path / "lm.pt"), built, "valid")
