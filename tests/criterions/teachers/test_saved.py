"""`xentw teach`, and the folder that it writes, as a teacher."""

import errno
import json
import logging
import os
import pickle
import shutil
import threading
import time

import filelock
import pytest
import torch
from fairseq import utils
from fairseq.data import indexed_dataset

from tests.support.building import assert_same_step, build, step
from tests.support.commands import Process, run
from tests.support.teachers import DISTILLATION, distillation, meet, opened, save_teacher, teach, with_options
from tests.support.training import TRANSFORMER, train
from xentw.criterions.teachers import folder as folder_format

MULTILINGUAL = "--task translation_multi_simple_epoch --lang-pairs en-de,en-fr --encoder-langtok src --decoder-langtok"
TASKS = {
    "backwards": "-s de -t en",
    "truncated": "-s en -t de --truncate-source --max-source-positions 5",
    "weighted": "--task translation_w -s en -t de",
    "mbart": "--task translation_from_pretrained_bart -s en -t de --langs en,de,fr --prepend-bos --upsample-primary 1",
    "tags in front": MULTILINGUAL,
    "tags for eos": f"{MULTILINGUAL} --lang-tok-replacing-bos-eos --lang-tok-style mbart --langs fr,en,de",
}
SLOW_TASKS = ("backwards", "truncated", "weighted", "mbart", "tags in front")


def written(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.iterdir() if file.suffix != ".lock"}


def entries(folder, student):
    return opened(student.task, folder).with_entries(student.sample)["saved_teacher"]


@pytest.mark.host
@pytest.mark.parametrize("name", ["tags for eos", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TASKS)])
def test_with_every_class_each_shard_of_each_task_gives_the_live_step(languages, tmp_path, name):
    data, flags = f"{languages}/pairs:{languages}/pairs2", TASKS[name].split()
    save_teacher(tmp_path / "teacher.pt", data, TRANSFORMER, *flags)
    teach(data, tmp_path / "teacher.pt", tmp_path / "saved", "--max-tokens", 60, "--distillation-temperature", 2)
    built = build(data, *flags)
    live, saved = (
        distillation(built.task, tmp_path / each, distillation_temperature=2.0) for each in ("teacher.pt", "saved")
    )
    samples = [built.sample]
    for epoch in (1, 2):
        built.task.load_dataset("train", epoch=epoch, combine=True)
        dataset = built.task.dataset("train")
        dataset.set_epoch(epoch)
        samples.append(dataset.collater([dataset[index] for index in range(len(dataset))]))
    for sample in samples:
        assert_same_step(step(saved, built.model, sample), step(live, built.model, sample))


def test_a_saved_ensemble_is_its_likeliest_classes_and_one_more_for_the_rest(data, student, ensemble, tmp_path):
    teach(data, ensemble, tmp_path, top_k=4)
    sample = student.sample
    with torch.no_grad():
        members = [member.model for member in opened(student.task, ensemble).members]
        first, second, own = (
            model(**sample["net_input"])[0].double().softmax(-1) for model in (*members, student.model)
        )
    top, classes = ((first + second) / 2).topk(4)
    t, s = (torch.cat([kept, 1 - kept.sum(-1, keepdim=True)], -1) for kept in (top, own.gather(-1, classes)))
    m = (t + s) / 2
    expected = {
        "forward_kl": t * (t / s).log(),
        "reverse_kl": s * (s / t).log(),
        "jsd": (t * (t / m).log() + s * (s / m).log()) / 2,
    }
    for divergence, terms in expected.items():
        criterion = distillation(student.task, tmp_path, distillation_divergence=divergence)
        found = criterion(student.model, sample).logging_output["distillation_loss"]
        assert found.item() == pytest.approx(terms[sample["target"] != 1].sum().item(), rel=1e-5)


def test_the_rest_of_a_sure_teacher_is_kept_however_small(data, student, teacher, tmp_path):
    state = torch.load(teacher, weights_only=True)
    state["model"]["decoder.output_projection.weight"] *= 8
    torch.save(state, tmp_path / "sure.pt")
    folder = teach(data, tmp_path / "sure.pt", tmp_path / "saved", top_k=8)
    live, saved = (
        opened(student.task, path).scores(student.sample, student.model, fuse=False)
        for path in (tmp_path / "sure.pt", folder)
    )
    kept = student.sample["target"] != 1
    expected = live.double().log_softmax(-1).sort(descending=True).values[..., 8:].logsumexp(-1)[kept]
    assert expected.min() < -20
    torch.testing.assert_close(saved.log_rest[kept].double(), expected, rtol=0, atol=1e-3)


def test_it_is_fused_and_sampling_changes_only_the_gradient(student, saved):
    exact = step(distillation(student.task, saved, fuse_projection="on"), student.model, student.sample)
    assert_same_step(
        step(distillation(student.task, saved, fuse_projection="off"), student.model, student.sample), exact
    )
    assert_same_step(
        step(distillation(student.task, saved, gradient_samples=999), student.model, student.sample), exact
    )
    loss, gradients, _ = step(distillation(student.task, saved, gradient_samples=4), student.model, student.sample)
    torch.testing.assert_close(loss, exact[0])
    head = "decoder.output_projection.weight"
    assert 0.9 < torch.cosine_similarity(gradients[head].flatten(), exact[1][head].flatten(), dim=0) < 0.99999


def test_the_entries_survive_the_trainers_cast_and_the_way_into_a_worker(student, saved):
    add_entries = opened(student.task, saved).with_entries
    before = len(pickle.dumps(add_entries))
    sample = add_entries(student.sample)
    assert len(pickle.dumps(add_entries)) == before
    cast = utils.apply_to_sample(lambda each: each.half() if each.dtype is torch.float32 else each, sample)
    again = pickle.loads(pickle.dumps(add_entries))(student.sample)
    torch.testing.assert_close(cast["saved_teacher"], again["saved_teacher"], rtol=0, atol=0)


def test_the_whole_folder_takes_under_six_bytes_an_entry(data, text, teacher, tmp_path, capsys):
    teach(data, teacher, tmp_path, top_k=32)
    lines = [line for split in ("train", "valid") for line in (text / f"{split}.tgt").read_text().splitlines()]
    tokens = sum(len(line.split()) + 1 for line in lines)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 6 * 32 * tokens
    printed = capsys.readouterr()
    assert "top 32 classes for 76 sentences" in printed.out
    assert "76/76" in printed.err


@pytest.mark.parametrize("name", ["teacher.json", "keys.npy", "places.npy", "*.entries.npy"])
def test_a_file_that_is_cut_short_ends_in_zeros_or_is_missing_is_refused(student, saved, tmp_path, name):
    (file,) = shutil.copytree(saved, tmp_path / "copy").glob(name)
    whole = file.read_bytes()
    for content in (whole[:-3], whole[:-24] + bytes(24)):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"{file.name} is (missing, cut short or changed|damaged)"):
            opened(student.task, file.parent)
    file.unlink()
    with pytest.raises(ValueError, match=file.name):
        opened(student.task, file.parent)


def test_another_teachers_entries_of_the_same_name_and_size_are_refused(data, student, ensemble, saved, tmp_path):
    (theirs,) = teach(data, ensemble, tmp_path / "other", top_k=4).glob("*.entries.npy")
    (ours,) = shutil.copytree(saved, tmp_path / "copy").glob("*.entries.npy")
    assert theirs.stat().st_size == ours.stat().st_size
    theirs.replace(ours)
    with pytest.raises(ValueError, match=f"{ours.name} is missing, cut short or changed"):
        opened(student.task, ours.parent)


def test_another_temperature_dictionary_direction_task_or_format_is_refused(data, student, saved, tmp_path):
    with pytest.raises(ValueError, match=r"saved at temperature 1\.0, not 2.*--distillation-temperature 1\.0"):
        distillation(student.task, saved, distillation_temperature=2)
    with pytest.raises(ValueError, match="translates src-tgt, but not the student's tgt-src"):
        distillation(build(data, "-s", "tgt", "-t", "src").task, saved)
    other = shutil.copytree(data, tmp_path / "data")
    (other / "dict.tgt.txt").write_text((data / "dict.src.txt").read_text())
    with pytest.raises(ValueError, match="another target dictionary"):
        distillation(build(other).task, saved)
    manifest = shutil.copytree(saved, tmp_path / "newer") / "teacher.json"
    manifest.write_text(json.dumps({"version": 3}))
    with pytest.raises(ValueError, match=r"format 3.*upgrade xentw"):
        distillation(student.task, manifest.parent)


def test_a_sentence_that_was_not_saved_is_never_given_anothers_entries(student, saved):
    source = student.sample["net_input"]["src_tokens"].clone()
    source[3, -2] = 3
    sample = student.sample | {"net_input": student.sample["net_input"] | {"src_tokens": source}}
    with pytest.raises(RuntimeError, match="lacks a sentence of this batch"):
        distillation(student.task, saved)(student.model, sample)


def test_a_key_depends_on_every_token_that_the_teacher_reads_and_not_on_padding():
    def key(source, previous, target):
        inputs = {"src_tokens": torch.tensor([source]), "prev_output_tokens": torch.tensor([previous])}
        return folder_format.pair_keys({"net_input": inputs, "target": torch.tensor([target])}, 1, "tokens")[0]

    plain = key([5, 6, 2], [2, 7], [7, 2])
    assert key([1, 1, 5, 6, 2], [2, 7, 1], [7, 2, 1]) == key([5, 6, 2, 1], [1, 2, 7], [1, 7, 2]) == plain
    others = [
        key([5, 6, 2], [9, 7], [7, 2]),  # a language tag in place of the first `</s>`
        key([9, 6, 2], [2, 7], [7, 2]),
        key([5, 6, 2], [2, 9], [9, 2]),
        key([5, 6], [2, 2, 7], [2, 7, 2]),
    ]
    assert len({plain, *others}) == 5


def binarised_again(data, folder, rows):
    """A copy of `data` whose training split is `rows`, each a split and a number there."""
    shutil.copytree(data, folder)
    for language in ("src", "tgt"):
        builder = indexed_dataset.make_builder(f"{folder}/train.src-tgt.{language}.bin", "mmap", 100)
        for split, row in rows:
            builder.add_item(indexed_dataset.make_dataset(f"{data}/{split}.src-tgt.{language}", "mmap")[row])
        builder.finalize(f"{folder}/train.src-tgt.{language}.idx")
    return folder


def test_it_serves_any_data_whose_sentences_it_holds_and_names_one_that_it_lacks(data, saved, tmp_path):
    half = [("valid", 3), *(("train", row) for row in range(63, 0, -2))]
    built = build(binarised_again(data, tmp_path / "half", half))
    meet(opened(built.task, saved), built, "train", "valid")
    with pytest.raises(ValueError, match=r"lacks sentence \d+ of .*half/test \(src to tgt\): run `xentw teach`"):
        meet(opened(built.task, saved), built, "test")

    more = binarised_again(data, tmp_path / "more", [*half, ("test", 0)])
    built = build(f"{data}:{more}")
    with pytest.raises(ValueError, match=f"lacks sentence 34 of {more}/train"):
        meet(opened(built.task, saved), built, "train")
    built = build(data, "--truncate-source", "--max-source-positions", "5")
    with pytest.raises(ValueError, match="lacks sentence"):
        meet(opened(built.task, saved), built, "train")


@pytest.mark.host
def test_a_run_needs_only_the_splits_that_it_reads_and_stops_before_its_first_update(data, teacher, tmp_path):
    folder = teach(data, teacher, tmp_path / "saved", "--valid-subset", "", top_k=4)
    flags = ["--teacher", folder, "--max-update", 1, "--no-save"]
    refused = train(data, tmp_path, *flags, criterion=DISTILLATION, check=False)
    assert f"of {data}/valid (src to tgt)" in refused.output
    assert refused.returncode
    assert not refused.records("train_inner")
    assert train(data, tmp_path, *flags, "--disable-validation", criterion=DISTILLATION).series("distillation_loss")


def test_validation_without_a_trainer_leaves_the_teacher_out_of_a_split_that_it_lacks(data, saved, caplog):
    built = build(data)
    teacher = opened(built.task, saved)
    assert teacher.scores(built.sample, built.model.eval(), fuse=True) is not None
    built.task.load_dataset("test")
    with caplog.at_level(logging.WARNING):
        assert teacher.scores(built.sample, built.model, fuse=True) is None
    assert "`loss` leaves out --teacher" in caplog.text


def test_a_second_writer_waits_and_then_finds_the_folder_finished(data, teacher, saved, tmp_path, caplog):
    with filelock.FileLock(tmp_path / "teacher.lock"), caplog.at_level(logging.WARNING):
        second = threading.Thread(target=teach, args=(data, teacher, tmp_path), kwargs={"top_k": 4}, daemon=True)
        second.start()
        while second.is_alive() and "waiting for another `xentw teach`" not in caplog.text:
            second.join(0.01)
        assert [file.name for file in tmp_path.iterdir()] == ["teacher.lock"]
        shutil.copytree(saved, tmp_path, ignore=shutil.ignore_patterns("*.lock"), dirs_exist_ok=True)
        before = written(tmp_path)
    second.join()
    assert written(tmp_path) == before


def test_a_folder_is_locked_while_it_is_written(saved, tmp_path):
    with folder_format.writing(tmp_path, folder_format.read_manifest(saved).recipe), pytest.raises(filelock.Timeout):
        filelock.FileLock(tmp_path / "teacher.lock").acquire(timeout=0)


def test_a_full_disk_at_any_write_is_carried_on_from(data, student, teacher, saved, tmp_path, monkeypatch):
    """Each attempt gets one write further than the last, so every kind of file fails once."""
    monkeypatch.setattr(folder_format, "_MOST_OPEN_PARTS", 3)
    sync, allowed = os.fsync, []

    def fill_up(descriptor):
        if not allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        allowed.pop()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    failed = []
    for writes in (0, 1, 1, 2, 3, 6, 1, 2):
        allowed[:] = range(writes)
        with pytest.raises(OSError, match="No space") as error:
            teach(data, teacher, tmp_path, "--max-tokens", 320, "--save-every", 0, top_k=4)
        failed.append(error.value.filename.rpartition("/")[2].removesuffix(".npy").rpartition(".")[2])
    assert set(failed) == {"json", "entries", "pairs", "keys", "places"}
    with pytest.raises(ValueError, match="not finished: run the same `xentw teach`"):
        distillation(student.task, tmp_path)
    allowed[:] = range(3)
    teach(data, teacher, tmp_path, top_k=4)
    torch.testing.assert_close(entries(tmp_path, student), entries(saved, student), rtol=0, atol=1e-5)
    assert not list(tmp_path.glob("*.pairs.npy"))


@pytest.mark.slow
def test_the_command_carries_on_after_a_kill(data, student, teacher, saved, tmp_path):
    shards = ":".join([str(data)] * 4)
    arguments = ["teach", shards, "--teacher", teacher, "--top-k", 4, "-o", tmp_path, "--cpu"]
    process = Process("xentw", *arguments, "--max-tokens", 1, "--save-every", 0)
    deadline = time.monotonic() + 300
    while not list(tmp_path.glob("00003-*")) and time.monotonic() < deadline:
        time.sleep(0.002)
    process.kill()
    assert process.finish(check=False).returncode
    manifest = folder_format.read_manifest(tmp_path)
    assert 3 <= manifest.pairs < 268
    first = tmp_path / f"{manifest.parts[0]}.entries.npy"
    written = first.stat().st_mtime_ns

    assert f" {manifest.pairs}/268" in run("xentw", *arguments).output
    assert first.stat().st_mtime_ns == written
    assert folder_format.read_manifest(tmp_path).pairs == 268
    torch.testing.assert_close(entries(tmp_path, student), entries(saved, student), rtol=0, atol=1e-5)


def test_teach_leaves_a_folder_alone_that_is_not_this_jobs(data, teacher, saved, tmp_path):
    before = written(saved)
    teach(data, teacher, saved, top_k=4)
    with pytest.raises(ValueError, match=r"other settings \(top_k\): name another folder"):
        teach(data, teacher, saved, top_k=5)
    assert written(saved) == before
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="holds other files"):
        teach(data, teacher, tmp_path)


def test_teach_refuses_bad_input(data, teacher, tmp_path):
    out = tmp_path / "saved"
    with pytest.raises(ValueError, match="--top-k must be"):
        teach(data, teacher, out, top_k=0)
    with pytest.raises(ValueError, match="nor the task translation takes --top-p 3"):
        teach(data, teacher, out, "--top-p", 3)
    with pytest.raises(FileNotFoundError, match="absent: no such folder"):
        teach(tmp_path / "absent", teacher, out)
    with pytest.raises(FileNotFoundError, match="Dataset not found: dev"):
        teach(data, teacher, out, "--valid-subset", "dev")
    with pytest.raises(ValueError, match="cannot be set up"):
        teach(data, with_options(teacher, tmp_path / "fr.pt", "task", target_lang="fr"), out)
    assert not out.exists()
    state = torch.load(teacher, weights_only=True)
    state["model"]["decoder.output_projection.weight"][9] = torch.nan
    torch.save(state, tmp_path / "nan.pt")
    with pytest.raises(ValueError, match="scores are NaN"):
        teach(data, tmp_path / "nan.pt", out)
