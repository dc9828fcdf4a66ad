"""`fairseq-train --tpu` on XLA's CPU device."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import xentw
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, assert_same_parameters, load_checkpoint, logged
from tests.support.ranks import call_in_fork, train_on_two_ranks
from tests.support.training import STOCK, train, train_arguments

pytestmark = pytest.mark.xla

SUPPORT = Path(__file__).parents[1] / "support"
# One bucket gives every batch one shape. 8 batches an epoch, so 10 updates cross into the second.
PLAIN = "--num-batch-buckets 1 --max-tokens 64 --optimizer sgd --lr 0.5 --label-smoothing 0.1 --max-update 10".split()
OPTIONS = "--class-weight-scheme inverse_sqrt --report-accuracy".split()
SAVING = "--save-interval-updates 3".split()


def train_on_xla(data, save_dir, *flags, **options):
    arguments = [arg for arg in train_arguments(data, save_dir, *PLAIN, *flags, **options) if arg != "--cpu"]
    result = run("fairseq-train", *arguments, "--tpu", "--user-dir", SUPPORT / "xla_probe")
    assert result.output.count("--tpu takes each batch only when") == 1
    return result


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    save_dir = tmp_path_factory.mktemp("xla")
    return train_on_xla(data, save_dir, *OPTIONS, *SAVING), save_dir


@pytest.fixture(scope="module")
def by_weights(data, tmp_path_factory):
    flags = "--normalize-by weights --max-update 3 --disable-validation --no-save".split()
    return train_on_xla(data, tmp_path_factory.mktemp("by_weights"), *OPTIONS, *flags)


@pytest.fixture(scope="module")
def stock(data, tmp_path_factory):
    return train_on_xla(data, tmp_path_factory.mktemp("stock"), "--no-save", criterion=STOCK)


def test_xla_matches_cpu(unbroken, data, tmp_path):
    on_xla, save_dir = unbroken
    on_cpu = train(data, tmp_path, *PLAIN, *OPTIONS, *SAVING)
    assert on_xla.series("num_updates") == list(range(1, 11))
    assert "accuracy" in logged(on_xla)[0]
    for tag in ("train_inner", "train", "valid"):
        assert_same_logs(logged(on_xla, tag), logged(on_cpu, tag))
    assert_same_parameters(save_dir, tmp_path, atol=1e-4)


def worst_costs(result, tag):
    """The most of each kind of cost in any step after the first, with compiles totalled over all steps."""
    steps = result.records(tag)
    worst = {name: max(step.get(name, 0) for step in steps[1:]) for name in steps[-1]}
    return worst | {"compiles": sum(step["compiles"] for step in steps)}


@pytest.mark.parametrize("tag", ["xla_train_step", "xla_valid_step"])
def test_weights_and_accuracy_cost_no_fallback_transfer_or_compile(unbroken, stock, tag):
    allowed = worst_costs(stock, tag)
    for name, count in worst_costs(unbroken[0], tag).items():
        assert count <= allowed.get(name, 0), name


def test_normalising_by_weights_costs_only_the_trainers_one_transfer(by_weights, stock):
    allowed = worst_costs(stock, "xla_train_step")
    for name in ("transfers", "aten::_local_scalar_dense", "compiles"):  # The transfer runs a graph of its own.
        allowed[name] += 1
    for name, count in worst_costs(by_weights, "xla_train_step").items():
        assert count <= allowed.get(name, 0), name


def test_a_mid_epoch_checkpoint_resumes_where_it_stopped(unbroken, data, tmp_path):
    whole, save_dir = unbroken
    position = load_checkpoint(save_dir, "checkpoint_1_3.pt")["extra_state"]["train_iterator"]
    assert (position["epoch"], position["iterations_in_epoch"]) == (1, 3)
    shutil.copy(save_dir / "checkpoint_1_3.pt", tmp_path / "checkpoint_last.pt")
    resumed = train_on_xla(data, tmp_path, *OPTIONS, "--disable-validation")
    assert resumed.series("loss") == whole.series("loss")[3:]
    assert_same_parameters(tmp_path, save_dir)


def test_bf16_follows_fp32(unbroken, data, tmp_path):
    flags = ["--bf16", "--max-update", 3, "--report-frequency-bands"]
    result = train_on_xla(data, tmp_path, *OPTIONS, *flags)
    assert result.series("loss") == pytest.approx(unbroken[0].series("loss")[:3], rel=0.02)
    assert result.series("valid_nll_rare", "valid")[0] > 0


SPOILT = [
    (0.5, -3, {}),
    (0.5, 4, {}),
    (math.nan, 0, {"weight": torch.zeros(4)}),
    (math.nan, 0, {"position_weight": torch.zeros(1), "reduction": "sum"}),
    (math.nan, 0, {"input_kind": "probs"}),
]


def _criterion_alone():
    import torch_xla
    from fairseq.data import Dictionary
    from fairseq.models import BaseFairseqModel

    from tests.support.xla_probe import totals
    from xentw.criterions import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion

    class Table(BaseFairseqModel):
        """Logits with no decoder, which would add a transfer of its own."""

        def __init__(self):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.randn(2, 8, len(words)))

        def forward(self):
            return self.logits * 1, None

        def get_normalized_probs(self, net_output, log_probs, sample=None):
            return net_output[0].log_softmax(-1)

    words = Dictionary()
    for count in range(1, 9):
        words.add_symbol(f"word{count}", count)
    reports = dict.fromkeys(("report_accuracy", "report_frequency_bands", "report_median_ppl"), True)
    cfg = LabelSmoothedXentWConfig(
        label_smoothing=0.1,
        class_weight_scheme="inverse_sqrt",
        class_counts="dictionary",
        normalize_by="weights",
        **reports,
    )
    criterion = LabelSmoothedXentWCriterion(cfg, SimpleNamespace(target_dictionary=words))
    device = torch_xla.device()
    model = Table().to(device)
    criterion.to(device)
    torch_xla.sync()

    before, kept = totals(), []
    for pads in (0, 3, 9):
        target = torch.randint(4, len(words), (16,)).masked_fill(torch.arange(16) < pads, words.pad()).view(2, 8)
        model.zero_grad()
        loss, size, log = criterion(model, {"net_input": {}, "target": target.to(device), "ntokens": 16 - pads})
        loss.backward()
        torch_xla.sync()
        kept.append((size, log))
    cost = {name: count - before.get(name, 0) for name, count in totals().items()}

    spoilt = []
    for score, target, options in SPOILT:
        logits = torch.tensor([[0.5, 0.5, score, 0.5]]).to(device).requires_grad_()
        loss = xentw.cross_entropy(logits, torch.tensor([target]).to(device), **options)
        loss.backward()
        spoilt.append([loss.item(), *logits.grad.cpu()[0].tolist()])
    return cost, [log["total"].item() for _, log in kept], spoilt


@pytest.fixture(scope="module")
def criterion_alone():
    return call_in_fork(_criterion_alone)


def test_batches_with_different_padding_take_one_compile_and_no_transfer(criterion_alone):
    cost, tokens, _ = criterion_alone
    assert {name: count for name, count in cost.items() if count} == {"compiles": 1}
    assert tokens == [16, 13, 7]


def test_a_target_out_of_range_or_a_nan_score_gives_nan_loss_and_gradient(criterion_alone):
    assert [[math.isnan(value) for value in values] for values in criterion_alone[2]] == [[True] * 5] * len(SPOILT)


def launch(data, save_dir, *flags):
    arguments = [arg for arg in train_arguments(data, save_dir, *flags) if arg != "--cpu"]
    return [*arguments, "--tpu", "--distributed-world-size", 2]


def test_two_xla_processes_match_two_cpu_ranks(data, tmp_path):
    # 3 batches an epoch, so that a dummy batch ends rank 1's group. The hook is off, so ranks must load xentw early.
    flags = [*PLAIN, *OPTIONS, "--batch-size", 24, "--update-freq", 2, "--max-update", 2, "--normalize-by", "weights"]
    flags += ["--max-tokens", 192, "--share-decoder-input-output-embed", "--user-dir", SUPPORT.parents[1] / "xentw"]
    env = {"XLA_GLOO_STORE": tmp_path / "store", "XENTW_AUTOLOAD": 0}
    on_xla = run("python", SUPPORT / "xla_over_gloo.py", *launch(data, tmp_path / "xla", *flags), env=env)
    on_cpu = train_on_two_ranks(data, tmp_path / "cpu", *flags)
    assert on_xla.series("bsz") == [64, 64]
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged(on_xla, tag), logged(on_cpu, tag))
    assert_same_parameters(tmp_path / "xla", tmp_path / "cpu", atol=1e-4)


@pytest.mark.parametrize(("devices", "message"), [(1, "is 2, but torch-xla uses every"), (2, "2 devices as threads")])
def test_a_launch_that_cannot_work_says_why(data, tmp_path, devices, message):
    result = run("fairseq-train", *launch(data, tmp_path), env={"CPU_NUM_DEVICES": devices}, check=False)
    assert result.returncode != 0
    assert message in result.output
