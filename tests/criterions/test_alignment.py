import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import xentw.plugin  # noqa: F401
from tests.support.building import LANGUAGE_MODEL, build
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, logged
from tests.support.manual import commands_with
from tests.support.training import COMMON, TRANSFORMER, train, train_arguments
from xentw.criterions.named_terms import LabelSmoothedXentWWithAlignmentConfig as Config
from xentw.criterions.named_terms import LabelSmoothedXentWWithAlignmentCriterion as Criterion

OURS = "label_smoothed_xent_w_with_alignment"
GUIDED = ["--arch", "transformer_align", "--alignment-layer", "0", "--load-alignments", "--alignment-lambda", "0.5"]


@pytest.fixture(scope="module")
def setting(linked):
    """The task, a model, and a batch with padding on both sides."""
    arguments = list(map(str, train_arguments(linked, "unused", *GUIDED, "--full-context-alignment", criterion=OURS)))
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), arguments))
    task = tasks.setup_task(cfg.task)
    task.load_dataset("train")
    torch.manual_seed(0)
    dataset = task.dataset("train")
    return task, task.build_model(cfg.model), dataset.collater([dataset[index] for index in range(8)])


def loss_and_gradients(criterion, model, sample):
    model.zero_grad()
    loss, _, logging_output = criterion(model, sample)
    loss.backward()
    gradients = {name: value.grad.clone() for name, value in model.named_parameters() if value.grad is not None}
    return loss.detach(), logging_output, gradients


@pytest.mark.slow
def test_training_logs_what_the_stock_criterion_logs(linked, tmp_path):
    flags = [*GUIDED, "--label-smoothing", "0.1", "--max-update", "16", "--no-save"]
    flags += ["--best-checkpoint-metric", "loss"]  # which is the default of the stock criterion alone
    ours = train(linked, tmp_path, *flags, "--smoothing-convention", "fairseq", criterion=OURS)
    stock = train(linked, tmp_path, *flags, criterion="label_smoothed_cross_entropy_with_alignment")
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(ours, tag), logged(stock, tag))
    first, *_, last = ours.series("valid_alignment_loss", "valid")
    assert last < first


@pytest.mark.parametrize("full_context", [False, True])
def test_fusing_changes_neither_loss_nor_gradients(setting, monkeypatch, full_context):
    task, model, sample = setting
    monkeypatch.setattr(model, "full_context_alignment", full_context)
    flags = {"alignment_lambda": 0.5, "label_smoothing": 0.1, "class_weight_scheme": "inverse_sqrt"}
    fused, plain = (
        loss_and_gradients(Criterion(Config(fuse_projection=fuse, **flags), task), model, sample)
        for fuse in ("on", "off")
    )
    assert fused[1]["alignment_loss"] > 0
    torch.testing.assert_close(fused, plain)


@pytest.mark.parametrize("shape", ["sentence", "token"])
def test_each_position_gets_its_own_links_and_weight(setting, shape):
    task, model, sample = setting
    batch, length = sample["target"].shape
    generator = torch.Generator().manual_seed(0)
    weight = torch.rand(batch, 1 if shape == "sentence" else length, dtype=torch.float64, generator=generator)
    sample = sample | {"position_weight": weight}
    attention = model(**sample["net_input"])[1]["attn"][0].tolist()
    expected = torch.zeros(batch, length, dtype=torch.float64)
    for (source, position), share in zip(sample["alignments"].tolist(), sample["align_weights"], strict=True):
        row, column = divmod(position, length)
        expected[row, column] -= share * math.log(attention[row][column][source])
    expected = (expected * weight)[:, 1:].reshape(-1, 1).float()

    guided, unguided = (Criterion(Config(alignment_lambda=value, ignore_prefix_size=1), task) for value in (2.0, 0.0))
    losses, _, logging_output = guided(model, sample, reduce=False)
    torch.testing.assert_close(losses - unguided(model, sample, reduce=False)[0], 2 * expected)
    torch.testing.assert_close(logging_output["alignment_loss"], expected.sum())
    torch.testing.assert_close(guided(model, sample)[0], losses.sum())


def test_attention_of_zero_is_finite(setting):
    task, model, sample = setting
    row, column = (sample["net_input"]["src_tokens"] == task.src_dict.pad()).nonzero()[0].tolist()
    sample = sample | {"alignments": torch.tensor([[column, row * sample["target"].shape[1]]])}
    loss, logging_output, gradients = loss_and_gradients(Criterion(Config(), task), model, sample)
    assert logging_output["alignment_loss"] == pytest.approx(-math.log(1e-20))
    assert all(tensor.isfinite().all() for tensor in (loss, *gradients.values()))


def test_a_batch_without_links_logs_the_same_keys(setting):
    task, model, sample = setting
    criterion = Criterion(Config(), task)
    loss, _, without = criterion(model, {key: value for key, value in sample.items() if "align" not in key})
    assert without["alignment_loss"] == 0
    assert loss == without["loss"]

    def layout(output):
        return [(key, type(value), getattr(value, "dtype", 0), getattr(value, "shape", 0)) for key, value in output]

    assert layout(without.items()) == layout(criterion(model, sample)[2].items())


@pytest.mark.parametrize("task_kind", ["translation", "language_modeling"])
def test_data_without_links_stops_at_the_first_batch(data, monolingual_data, task_kind):
    if task_kind == "translation":
        built = build(data, "--load-alignments")
    else:
        built = build(monolingual_data, model=LANGUAGE_MODEL)
    built.task.load_dataset("train")
    with pytest.raises(RuntimeError, match=r"train has no links: binarise the data with --align-suffix"):
        Criterion(Config(), built.task)(built.model, built.sample)
    assert Criterion(Config(), built.task).eval()(built.model, built.sample).logging_output["alignment_loss"] == 0


def test_bad_settings(setting, monkeypatch):
    task, model, sample = setting
    with pytest.raises(ValueError, match=r"--alignment-lambda .* -1"):
        Criterion(Config(alignment_lambda=-1.0), task)
    monkeypatch.setattr(model, "alignment_layer", 4)
    with pytest.raises(RuntimeError, match="--alignment-layer below --decoder-layers"):
        Criterion(Config(), task)(model, sample)
    monkeypatch.setattr(task, "cfg", SimpleNamespace(load_alignments=False))
    with pytest.raises(ValueError, match="needs --load-alignments"):
        Criterion(Config(), task)


@pytest.mark.slow
def test_the_manuals_commands_run_with_a_narrow_model(linked, tmp_path):
    for split in ("train", "valid"):
        for suffix, manuals_suffix in {"src": "en", "tgt": "es", "links": "links"}.items():
            shutil.copy(linked.with_name("text") / f"{split}.{suffix}", tmp_path / f"{split}.{manuals_suffix}")
    (binarising,) = commands_with("terms.md", "--align-suffix")
    run(*binarising, cwd=tmp_path)

    sizes = [*TRANSFORMER[TRANSFORMER.index("--encoder-layers") :], "--decoder-layers", "6"]
    (training,) = commands_with(
        "terms.md", "--arch transformer_align", [*sizes, *COMMON, "--max-update", "1", "--no-save"]
    )
    assert run(*training, cwd=tmp_path).series("alignment_loss")[0] > 0
