"""Whole runs with each kind of teacher: saved against live, on two ranks, and on XLA."""

import shutil

import pytest

from tests.support.commands import run
from tests.support.comparing import assert_same_logs, assert_same_parameters, logged
from tests.support.manual import commands_with
from tests.support.ranks import train_on_two_ranks
from tests.support.sweeps import SMALL_MODEL, launch_folder, validations
from tests.support.teachers import DISTILLATION, WIDER, save_teacher, teach
from tests.support.training import COMMON, TRANSFORMER, train, train_arguments

SGD = "--optimizer sgd --lr 0.2 --label-smoothing 0.1 --report-accuracy".split()
KINDS = ("ensemble", "saved")


@pytest.fixture
def flags(kind, request):
    teacher = request.getfixturevalue(kind)
    return [*SGD, "--criterion", DISTILLATION, "--class-weight-scheme", "inverse_sqrt", "--teacher", teacher]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more"),
    [
        (
            "-s en -t de",
            "--upsample-primary 3 --num-batch-buckets 2 --max-tokens 80 --max-source-positions 10 --num-workers 1"
            " --skip-invalid-size-inputs-valid-test --dropout 0.1",
        ),
        (
            "--task translation_multi_simple_epoch --lang-pairs en-de,en-fr --encoder-langtok tgt --decoder-langtok",
            "--sampling-method temperature --sampling-temperature 5 --ignore-prefix-size 1",
        ),
    ],
    ids=["bilingual", "multilingual"],
)
def test_with_every_class_a_saved_teacher_trains_to_the_live_ones_losses(languages, tmp_path, task, more):
    data = f"{languages}/pairs:{languages}/pairs2"
    save_teacher(tmp_path / "teacher.pt", data, WIDER, *task.split())
    teach(data, tmp_path / "teacher.pt", tmp_path / "teacher")
    flags = [*SGD, *task.split(), *more.split(), "--max-epoch", 3, "--criterion", DISTILLATION]
    live = train(data, tmp_path / "live", *flags, "--teacher", tmp_path / "teacher.pt")
    saved = train(data, tmp_path / "saved", *flags, "--teacher", tmp_path / "teacher")
    assert len(live.records("valid")) == 3
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(saved, tag), logged(live, tag))
    assert_same_parameters(tmp_path / "saved", tmp_path / "live", atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_equal_one_with_twice_the_update_freq(data, tmp_path, flags):
    """An epoch of three batches ends with a dummy on rank 1."""
    flags += ["--batch-size", 24, "--max-epoch", 2]
    one = train(data, tmp_path / "one", *flags, "--update-freq", 2)
    two = train_on_two_ranks(data, tmp_path / "two", *flags, "--ddp-backend", "pytorch_ddp")
    assert len(two.series("distillation_loss")) == 4
    assert_same_logs(logged(two), logged(one))
    assert two.series("valid_loss", "valid") == pytest.approx(one.series("valid_loss", "valid"), abs=0.0011)
    assert_same_parameters(tmp_path / "two", tmp_path / "one", atol=1e-5)


@pytest.mark.xla
@pytest.mark.parametrize("kind", KINDS)
def test_xla_logs_what_the_cpu_logs(data, tmp_path, flags):
    on_cpu = train_arguments(data, tmp_path, *flags, "--max-update", 2, "--no-save")
    on_xla = ["--tpu" if argument == "--cpu" else argument for argument in on_cpu]
    expected = run("fairseq-train", *on_cpu)
    actual = run("fairseq-train", *on_xla)
    assert "on the lean backend" in actual.output
    assert len(actual.series("distillation_loss")) == 2
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(actual, tag), logged(expected, tag))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["saved"])
def test_a_saved_teacher_serves_moved_and_weighted_data_fp16_sampling_and_fairseq_validate(data, tmp_path, flags):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "train.weights").write_text("1\n2\n" * 32)
    flags += ["--task", "translation_w", "--data-weights", "weights"]
    exact = train(data, tmp_path / "exact", *flags, "--max-update", 2)
    cheap = train(
        data,
        tmp_path / "cheap",
        *flags,
        "--max-update",
        2,
        *"--fp16 --fp16-no-flatten-grads --fp16-init-scale 1 --gradient-samples 16".split(),
    )
    assert cheap.series("distillation_loss") == pytest.approx(exact.series("distillation_loss"), rel=0.02)
    student = ["--path", tmp_path / "exact/checkpoint_last.pt", "--task", "translation_w", "--batch-size", 8]
    student += ["--valid-subset", "valid,test", "--num-workers", 0, "--log-format", "json"]
    validated = run("fairseq-validate", data, *student)
    (unseen,) = validated.records("test")
    assert unseen["test_loss"] > 0
    assert "test_distillation_loss" not in unseen
    assert "`loss` leaves out --teacher" in validated.output
    assert validated.series("valid_loss", "valid") == pytest.approx(exact.series("valid_loss", "valid"), abs=0.0011)


@pytest.mark.slow
def test_the_manuals_commands_for_each_kind_of_teacher_run(data, tmp_path):
    launch_folder(tmp_path, data)
    (tmp_path / "big").mkdir()
    save_teacher(tmp_path / "big/checkpoint_best.pt", data, TRANSFORMER)
    shutil.copytree(data, tmp_path / "wmt")
    save_teacher(tmp_path / "wmt/model.pt", data, TRANSFORMER, stock=True)
    (saving,) = commands_with("teachers.md", "xentw teach data-bin")
    run(*saving, cwd=tmp_path)

    tiny = [*TRANSFORMER, *COMMON, "--max-update", "1", "--no-save"]
    for teacher in ("--teacher big/checkpoint_best.pt --label", "--teacher big-top32", "--teacher-data"):
        (training,) = commands_with("teachers.md", teacher, tiny)
        assert run(*training, cwd=tmp_path).series("distillation_loss")[0] > 0
    (by_config,) = commands_with("teachers.md", "--config-name distillation")
    run(*by_config, *SMALL_MODEL, "hydra.run.dir=job", cwd=tmp_path)
    first, second = validations(tmp_path / "job", "xent_loss")
    assert second < first
