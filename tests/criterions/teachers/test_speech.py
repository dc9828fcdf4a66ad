"""Teachers of a speech student: a saved text model, and a speech model, live or saved."""

import json
import random
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
from fairseq.data import Dictionary

from tests.support.building import assert_same_step, build, step
from tests.support.commands import run
from tests.support.manual import commands_with
from tests.support.teachers import ASKS_FOR_THE_FOLDER, distillation, meet, opened, save_teacher, teach
from tests.support.training import COMMON, CRITERION, TRANSFORMER, train

SPEECH = [*TRANSFORMER, "--task", "speech_to_text", "--arch", "s2t_transformer", "--conv-channels", "8"]
SPEECH += ["--criterion", CRITERION]
TAGGED = ["--config-yaml", "tagged.yaml", "--ignore-prefix-size", "1"]
COLUMNS = ("id", "audio", "n_frames", "src_text", "tgt_text", "tgt_lang")


def write_manifest(path, rows, columns=COLUMNS):
    lines = [columns, *([str(row[column]) for column in columns] for row in rows)]
    path.write_text("".join("\t".join(line) + "\n" for line in lines))


def read_manifest(path):
    return [dict(zip(COLUMNS, line.split("\t"), strict=True)) for line in path.read_text().splitlines()[1:]]


def edit_manifest(path, **changes):
    write_manifest(path, [row | changes for row in read_manifest(path)])


@pytest.fixture(scope="module")
def spoken(languages, tmp_path_factory):
    """English speech with German targets. `train` and `train_more` have the same ids and targets, row for row."""
    folder = tmp_path_factory.mktemp("spoken")
    tokens = (languages / "dict.txt").read_text(encoding="utf-8")
    (folder / "dict.txt").write_text(tokens, encoding="utf-8")
    (folder / "tagged.txt").write_text(tokens + "<lang:de> 1\n<lang:cs> 1\n", encoding="utf-8")
    plain = {
        "input_feat_per_channel": 4,
        "bpe_tokenizer": {"bpe": "sentencepiece", "sentencepiece_model": str(languages / "pieces.model")},
        "transforms": {"_train": ["specaugment"]},
        "specaugment": {"time_mask_N": 2, "time_mask_T": 4, "time_mask_p": 1.0},
    }
    configs = {
        "config": {},
        "untagged": {"vocab_filename": "tagged.txt"},
        "tagged": {"vocab_filename": "tagged.txt", "prepend_tgt_lang_tag": True},
        "appended": {"vocab_filename": "tagged.txt", "prepend_bos_and_append_tgt_lang_tag": True},
        "sampled": {"bpe_tokenizer": plain["bpe_tokenizer"] | {"sentencepiece_enable_sampling": True}},
        "joined": {"dataset_transforms": {"_train": ["concataugment"]}},
    }
    for name, changes in configs.items():
        (folder / f"{name}.yaml").write_text(json.dumps(plain | changes))

    generator = random.Random(0)

    def sentence(letters):
        return " ".join("".join(generator.choices(letters, k=2)) for _ in range(generator.randint(1, 4)))

    targets = [sentence("efg") for _ in range(6)]
    for number, split in enumerate(("train", "train_more", "valid")):
        rows = []
        for row, target in enumerate(targets):
            frames = 40 + 3 * generator.randrange(5) + number
            audio = folder / f"{split}-{row}.npy"
            np.save(audio, np.random.default_rng([number, row]).normal(size=(frames, 4)).astype(np.float32))
            rows.append(dict(zip(COLUMNS, (row, audio, frames, sentence("abc"), target, "de"), strict=True)))
        write_manifest(folder / f"{split}.tsv", rows)
    return folder


@pytest.fixture
def copied(spoken, tmp_path):
    return shutil.copytree(spoken, tmp_path / "st-data")


@pytest.fixture(scope="module")
def translator(languages, spoken):
    """The model of `mt.pt`, which translates English text into German."""
    return save_teacher(spoken / "mt.pt", languages / "pairs", TRANSFORMER, "-s", "en", "-t", "de")


@pytest.fixture
def as_text(languages, translator):
    return ["--task", "speech_to_text", "--bpe", "sentencepiece", "--sentencepiece-model", languages / "pieces.model"]


def whole_batch(task, split):
    task.load_dataset(split)
    dataset = task.dataset(split)
    return dataset.collater([dataset[index] for index in range(len(dataset))])


@pytest.mark.host
def test_each_utterance_gets_the_text_teachers_scores_for_its_own_src_text(
    languages, spoken, translator, as_text, tmp_path
):
    splits = "train,train_more"
    teach(spoken, spoken / "mt.pt", tmp_path, *as_text, "--train-subset", splits, "--max-tokens", 30)
    built = build(spoken, model=SPEECH)
    teacher = opened(built.task, tmp_path)
    meet(teacher, built, splits)
    sample = whole_batch(built.task, splits)
    top = teacher.scores(sample, built.model, fuse=True)
    found = torch.zeros(top.log_probs.shape).scatter(-1, top.classes.long(), top.log_probs)

    pieces = sentencepiece.SentencePieceProcessor(str(languages / "pieces.model"))
    dictionary = Dictionary.load(str(languages / "dict.txt"))
    rows = [row for split in splits.split(",") for row in read_manifest(spoken / f"{split}.tsv")]
    texts = {(int(row["id"]), int(row["n_frames"])): row["src_text"] for row in rows}
    inputs = sample["net_input"]
    for row, length in enumerate(sample["target_lengths"]):
        text = texts[sample["id"][row].item(), inputs["src_lengths"][row].item()]
        source = dictionary.encode_line(" ".join(pieces.encode(text, out_type=str)), add_if_not_exist=False).long()
        logits, _ = translator(source[None], torch.tensor([len(source)]), inputs["prev_output_tokens"][[row], :length])
        torch.testing.assert_close(found[row, :length], logits[0].log_softmax(-1), rtol=0, atol=2e-5)


@pytest.mark.host
@pytest.mark.parametrize("flags", [TAGGED, ["--config-yaml", "appended.yaml"]], ids=["tag first", "tag last"])
def test_a_saved_speech_teacher_is_the_live_one_on_audio_without_augmentation(copied, tmp_path, flags):
    save_teacher(tmp_path / "teacher.pt", copied, SPEECH, *flags)
    shutil.copy(copied / "train.tsv", copied / "valid.tsv")
    teach(copied, tmp_path / "teacher.pt", tmp_path / "saved", "--valid-subset", "", "--max-tokens", 1)
    built = build(copied, *flags, model=SPEECH)
    live, saved = (distillation(built.task, tmp_path / name) for name in ("teacher.pt", "saved"))
    dataset = built.task.dataset("valid")
    for item in dataset:  # One at a time, since the model's convolutions see the padding.
        sample = dataset.collater([item])
        assert_same_step(step(saved, built.model, sample), step(live, built.model, sample))


def test_a_folder_serves_a_manifest_until_what_its_teacher_read_has_changed(spoken, copied, as_text, tmp_path):
    save_teacher(tmp_path / "speech.pt", spoken, SPEECH)
    by_audio = teach(spoken, tmp_path / "speech.pt", tmp_path / "audio", "--bf16", top_k=2)
    by_text = teach(spoken, spoken / "mt.pt", tmp_path / "text", *as_text, top_k=2)
    built = build(copied, model=SPEECH)
    first, _, *others = read_manifest(spoken / "train.tsv")
    for change, serving, lacking in (({"src_text": "cc"}, by_audio, by_text), ({"id": "new"}, by_text, by_audio)):
        write_manifest(copied / "train.tsv", [*others[::-1], first | change | {"audio": "moved.npy"}])
        meet(opened(built.task, serving), built, "train")
        with pytest.raises(ValueError, match=r"lacks sentence 5 of .*train\.tsv: run `xentw teach`"):
            meet(opened(built.task, lacking), built, "train")


def test_two_recordings_under_one_name_are_refused(copied, tmp_path):
    save_teacher(tmp_path / "teacher.pt", copied, SPEECH)
    shutil.copy(copied / "train.tsv", copied / "valid.tsv")
    edit_manifest(copied / "valid.tsv", audio="other.npy")
    with pytest.raises(ValueError, match=r"train-0\.npy and other\.npy have the same id"):
        teach(copied, tmp_path / "teacher.pt", tmp_path / "saved")


def test_teach_stops_before_it_writes_if_a_text_teacher_would_misread_the_data(copied, as_text, tmp_path):
    def refused(message, *flags):
        with pytest.raises(ValueError, match=message):
            teach(copied, copied / "mt.pt", tmp_path / "saved", *flags)
        assert not (tmp_path / "saved").exists()

    refused(r"does not know \d+% of the tokens of src_text in .*train\.tsv.*--bpe", "--task", "speech_to_text")
    refused("another target dictionary.*vocab_filename in untagged.yaml", *as_text, "--config-yaml", "untagged.yaml")
    for config in ("sampled.yaml", "joined.yaml"):
        refused(f"{config} samples or joins targets", *as_text, "--config-yaml", config)
    refused("nor the task speech_to_text takes --truncate-source", *as_text, "--truncate-source")
    write_manifest(copied / "valid.tsv", read_manifest(copied / "valid.tsv"), ("id", "audio", "n_frames", "tgt_text"))
    refused(r"valid\.tsv has no src_text for the id 0", *as_text)
    edit_manifest(copied / "train.tsv", tgt_lang="cs")
    refused(r"translates en-de, but not the student's \*-cs", *as_text)
    with pytest.raises(ValueError, match="it reads text: save it for this student with `xentw teach"):
        opened(build(copied, model=SPEECH).task, copied / "mt.pt")


def test_a_text_teacher_and_a_speech_student_with_tags_are_refused(languages, copied, as_text, tmp_path):
    data = shutil.copytree(languages / "pairs", tmp_path / "pairs")
    shutil.copy(copied / "tagged.txt", data / "dict.de.txt")
    save_teacher(tmp_path / "mt.pt", data, TRANSFORMER, "-s", "en", "-t", "de")
    with pytest.raises(ValueError, match="neither has tags, but there is prepend_tgt_lang_tag: true"):
        teach(copied, tmp_path / "mt.pt", tmp_path / "saved", *as_text, "--config-yaml", "tagged.yaml")


def test_a_text_teachers_source_dictionary_must_have_its_digest(languages, spoken, as_text, tmp_path):
    data = shutil.copytree(languages / "pairs", tmp_path / "pairs")
    for name in ("mt.pt", "stock.pt"):
        save_teacher(tmp_path / name, data, TRANSFORMER, "-s", "en", "-t", "de", stock=name == "stock.pt")
    with pytest.raises(ValueError, match=f"does not identify its dictionaries. {ASKS_FOR_THE_FOLDER}"):
        teach(spoken, tmp_path / "stock.pt", tmp_path / "saved", *as_text)
    shutil.copy(spoken / "tagged.txt", data / "dict.en.txt")
    with pytest.raises(ValueError, match=f"holds other dictionaries than it was trained with. {ASKS_FOR_THE_FOLDER}"):
        teach(spoken, tmp_path / "mt.pt", tmp_path / "saved", *as_text)
    for name in ("mt.pt", "stock.pt"):  # the same model, so the second finds its folder finished
        teach(spoken, tmp_path / name, tmp_path / "saved", *as_text, "--teacher-data", languages / "pairs")


@pytest.mark.host
def test_a_speech_teacher_with_other_tags_or_of_another_language_is_refused(spoken, copied, tmp_path):
    edit_manifest(copied / "train.tsv", tgt_lang="cs")
    train(copied, tmp_path, *TAGGED, "--max-update", 1, "--disable-validation", model=SPEECH)
    save_teacher(tmp_path / "stock.pt", copied, SPEECH, *TAGGED, stock=True)
    untagged = build(copied, "--config-yaml", "untagged.yaml", model=SPEECH).task
    german = build(spoken, *TAGGED, model=SPEECH).task
    for name, data in (("checkpoint_last.pt", None), ("stock.pt", str(copied))):
        opened(build(copied, *TAGGED, model=SPEECH).task, tmp_path / name, data)
        with pytest.raises(ValueError, match="with prepend_tgt_lang_tag: true, and the student with no tags"):
            opened(untagged, tmp_path / name, data)
        with pytest.raises(ValueError, match=r"it translates \*-cs, but not the student's \*-de"):
            opened(german, tmp_path / name, data)

    state = torch.load(tmp_path / "checkpoint_last.pt", weights_only=False)
    state["extra_state"]["xentw"]["speech"] = {}  # as in a checkpoint of xentw 0.3
    torch.save(state, tmp_path / "older.pt")
    with pytest.raises(ValueError, match=f"does not identify its language tags. {ASKS_FOR_THE_FOLDER}"):
        opened(untagged, tmp_path / "older.pt")


@pytest.mark.host
def test_the_manuals_commands_train_speech_with_a_text_teacher_and_the_other_terms(
    languages, translator, copied, tmp_path
):
    shutil.copy(copied / "mt.pt", tmp_path)
    shutil.copy(languages / "pieces.model", tmp_path / "en.model")
    splits = ["--train-subset", "train,train_more"]
    (saving,) = commands_with("teachers.md", "xentw teach st-data")
    run(*saving, *splits, cwd=tmp_path)
    flags = [*SPEECH, *COMMON, *splits, "--corpus-weights", "train_more=0.5", "--dropout", "0.1"]
    (training,) = commands_with("teachers.md", "fairseq-train st-data", flags)
    result = run(*training, "--max-epoch", 1, "--num-workers", 1, "--no-save", cwd=tmp_path)
    for term in ("distillation_loss", "ctc_loss", "rdrop_kl_loss"):
        assert min(result.series(term)) > 0
    assert result.series("valid_distillation_loss", "valid")[0] > 0
