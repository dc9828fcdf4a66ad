"""The modules, the two compatibility functions, and what bad arguments give."""

import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import gradient_of
from tests.support.oracle import assert_near, expected_loss, random_problem
from xentw.engine.options import Options
from xentw.losses.keywords import Keywords

X, Y = torch.zeros(3, 4), torch.tensor([0, 1, 2])


def test_signatures_and_help_keep_in_step_with_the_options():
    declared = dataclasses.asdict(Options())
    assert set(Keywords.__annotations__) == set(declared)
    for entry_point in (xentw.cross_entropy, xentw.linear_cross_entropy, xentw.LinearCrossEntropyLoss):
        defaults = {name: value.default for name, value in inspect.signature(entry_point).parameters.items()}
        assert {name: ({"input_kind": "logits"} | defaults)[name] for name in declared} == declared
    assert all(f"        {name}: " in inspect.getsource(xentw.cross_entropy).split('"""')[1] for name in declared)


@pytest.mark.parametrize("fused", [False, True])
def test_evaluate_tells_of_each_position(backend, fused):
    torch.manual_seed(0)
    hidden, matrix = (
        torch.randn(2, 3, 4, device=backend.device, requires_grad=True),
        torch.randn(7, 4, device=backend.device),
    )
    logits, target = F.linear(hidden, matrix), torch.tensor([[0, 1, 6], [1, 3, 2]], device=backend.device)
    weight, shares, kept = torch.rand(7, device=backend.device), torch.rand(2, 1, device=backend.device), target != 1
    module = xentw.CrossEntropyLoss(weight, dim=-1, ignore_index=1, label_smoothing=0.1, backend=backend.name)
    source = xentw.Projection(hidden, matrix) if fused else logits
    found = module.evaluate(source, target, position_weight=shares, predict=True)
    assert found.loss == module(source, target, position_weight=shares)
    assert_near(found.nll, F.cross_entropy(logits.mT, target, ignore_index=1, reduction="none").cpu())
    assert_near(found.weight, (weight[target] * shares * kept).cpu())
    assert torch.equal(found.prediction, logits.argmax(-1) * kept)
    assert [tensor.requires_grad for tensor in found] == [True, False, False, False]
    assert module.evaluate(source, target).prediction is None


def test_an_output_unpacks_into_four_and_keeps_the_rest_when_it_is_changed():
    output = xentw.LossOutput(*torch.arange(8.0))._replace(loss=torch.tensor(9.0))
    assert list(output) == [9, 1, 2, 3]
    assert [output.entropy, output.cross_entropy, output.divergence, output.second_nll] == [4, 5, 6, 7]


def test_the_details_may_be_changed_before_the_backward_pass():
    logits = X.clone().requires_grad_()
    output = xentw.CrossEntropyLoss(reduction="sum").evaluate(logits, Y, predict=True)
    output.nll.div_(2), output.prediction.add_(1)
    assert_near(gradient_of(output.loss, logits), 0.25 - F.one_hot(Y, 4))


def test_a_module_follows_every_change_to_its_options_and_weights():
    module, x = xentw.CrossEntropyLoss(torch.ones(4), convention="weighted", label_smoothing=0.1), torch.randn(3, 4)
    module(x, Y)
    module.weight.data[0], module.softcap = 5, 2
    options = {"weight": torch.tensor([5.0, 1, 1, 1]), "convention": "weighted", "label_smoothing": 0.1, "softcap": 2}
    assert_near(module(x, Y), expected_loss(x, Y, **options))


def test_a_module_that_was_pickled_without_a_cap_has_none():
    module = xentw.CrossEntropyLoss()
    del module.softcap
    assert module(X, Y).item() == pytest.approx(1.386294)


@pytest.mark.parametrize("seed", range(5))
def test_modules(seed):
    target, options = random_problem(seed, (2, 3), 7)
    hidden, weight, bias = torch.randn(2, 3, 4), torch.randn(7, 4), torch.randn(7)
    logits = F.linear(hidden, weight, bias)
    expected = expected_loss(logits, target, **options)
    call = {key: options.pop(key, None) for key in ("position_weight", "denominator")}
    assert_near(xentw.CrossEntropyLoss(dim=-1, **options)(logits, target, **call), expected)
    assert_near(xentw.LinearCrossEntropyLoss(**options)(hidden, weight, target, linear_bias=bias, **call), expected)


def test_a_module_checks_its_options_when_it_is_made():
    with pytest.raises(ValueError, match="label_smoothing"):
        xentw.CrossEntropyLoss(label_smoothing=2)


@pytest.mark.parametrize("column", [False, True])
@pytest.mark.parametrize("reduce", [False, True])
@pytest.mark.parametrize("ignore_index", [None, 1])
@pytest.mark.parametrize("shape", [(9,), (2, 5)])
def test_label_smoothed_nll_loss_is_fairseqs(shape, ignore_index, reduce, column):
    from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss

    torch.manual_seed(0)
    lprobs = torch.randn(*shape, 4).log_softmax(-1).requires_grad_()
    target = torch.randint(4, (*shape, 1) if column else shape)
    arguments = (lprobs, target, 0.1, ignore_index, reduce)
    for which in range(2):
        found, expected = xentw.label_smoothed_nll_loss(*arguments)[which], label_smoothed_nll_loss(*arguments)[which]
        assert_near(found, expected)
        assert_near(gradient_of(found.sum(), lprobs), gradient_of(expected.sum(), lprobs))


def test_label_smoothed_nll_loss_weighs_only_the_loss():
    lprobs, weight = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), torch.tensor([1.0, 2, 3, 4])
    found = xentw.label_smoothed_nll_loss(lprobs, torch.tensor([3]), 0.2, ignore_index=1, weight=weight)
    assert [value.item() for value in found] == pytest.approx([4.296396, 0.916291])


def test_spatial_softmax_scales_only_the_gradient():
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 4, 5, requires_grad=True)
    labels, weight = torch.randint(-1, 3, (2, 4, 5), dtype=torch.int32), torch.rand(2, 4, 5)
    probabilities, loss = xentw.spatial_softmax_with_loss(logits, labels, weight, scale=4)
    expected = expected_loss(logits, labels, position_weight=weight, ignore_index=-1, dim=1)
    assert_near(probabilities, logits.softmax(1))
    assert_near(loss, expected)
    assert_near(gradient_of(loss, logits), 4 * gradient_of(expected, logits))
    assert xentw.spatial_softmax_with_loss(logits, labels, weight * 0)[1] == 0
    exact = logits.detach().double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: xentw.spatial_softmax_with_loss(x, labels, weight), exact, fast_mode=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"label_smoothing": 1.5}, ValueError, r"label_smoothing must be in \[0, 1\], not 1.5"),
        ({"label_smoothing": torch.nan}, ValueError, "not nan"),
        ({"label_smoothing": "0.1"}, TypeError, "must be a number, not str"),
        ({"temperature": 0}, ValueError, "temperature must be finite and above 0, not 0"),
        ({"temperature": torch.nn.Parameter(torch.tensor(1.0))}, TypeError, "divide the logits by it, or the hidden"),
        ({"temperature": torch.ones(3)}, TypeError, "divide the logits by it, or the hidden states"),
        ({"z_loss": torch.nn.Parameter(torch.tensor(0.0))}, TypeError, "z_loss must be a number"),
        ({"softcap": 0}, ValueError, "softcap must be finite and above 0, not 0"),
        ({"softcap": 1, "input_kind": "probs"}, ValueError, "softcap needs logits"),
        ({"target": None}, TypeError, "target must be a tensor"),
        ({"input": xentw.Projection(X, X), "dim": 0}, ValueError, "classes last"),
        ({"temperature": 1e-50}, ValueError, "temperature must be between 1e-18 and 1e.18"),
        ({"softcap": 1e50}, ValueError, "softcap must be between"),
        ({"z_loss": 1e40}, ValueError, "z_loss must be between"),
        ({"denominator": 1e-50}, ValueError, "denominator must be between"),
        ({"weight": torch.ones(4).double() * 1e40}, ValueError, "weight is 1e.40, which float32 cannot hold"),
        ({"weight": torch.ones(4).double() * 1e-50}, ValueError, "weight is 1e-50, which float32 cannot hold"),
        ({"position_weight": torch.ones(3).double() * 1e-50}, ValueError, "float32 cannot hold"),
        ({"recompute": "yes"}, TypeError, "True or False"),
        ({"gradient_samples": 0}, ValueError, "at least 1"),
        ({"gradient_samples": 1.5}, TypeError, "must be an integer"),
        ({"focal_gamma": -1}, ValueError, "focal_gamma .* not -1"),
        ({"convention": "keras"}, ValueError, "nonpad, weighted, fairseq, torch, not 'keras'"),
        ({"reduction": "avg"}, ValueError, "none, sum, mean, not 'avg'"),
        ({"backend": "gpu"}, ValueError, "not 'gpu'"),
        ({"ignore_index": 1.0}, TypeError, "integer or None"),
        ({"weight": [1, 1, 1, 1]}, TypeError, "weight must be a tensor, not list"),
        ({"weight": torch.ones(5)}, ValueError, "4 classes, not 5"),
        ({"weight": torch.ones(1, 4)}, ValueError, r"\(1, 4\)"),
        ({"weight": torch.tensor([1, -2.0, 1, 1])}, ValueError, r"weight\[1\] .* not -2"),
        ({"weight": torch.tensor([1, 1, torch.nan, 1])}, ValueError, r"weight\[2\] .* not nan"),
        ({"weight": torch.ones(4, requires_grad=True)}, ValueError, "detach"),
        ({"smoothing_prior": torch.ones(4), "convention": "torch"}, ValueError, "nonpad"),
        ({"smoothing_prior": torch.eye(4)[1], "ignore_index": 1}, ValueError, "no mass"),
        ({"position_weight": torch.ones(2)}, ValueError, r"\(2,\) does not broadcast to the target's \(3,\)"),
        ({"position_weight": torch.ones(3, 1)}, ValueError, "does not broadcast"),
        ({"z_loss": 0.1, "input_kind": "log_probs"}, ValueError, "z_loss needs logits"),
        ({"denominator": 2, "reduction": "sum"}, ValueError, "needs the reduction 'mean'"),
        ({"denominator": torch.ones(2)}, ValueError, "one number"),
        ({"target": Y[:2]}, ValueError, r"shape \(3, 4\) .* shape \(2,\)"),
        ({"target": F.one_hot(Y, 4)}, ValueError, r"torch.int64 of shape \(3, 4\)"),
        ({"target": Y.float()}, TypeError, "torch.float32"),
        ({"target": Y.bool()}, TypeError, "torch.bool"),
        ({"target": Y.to("meta")}, ValueError, "target is on meta"),
        ({"target": X, "backend": "cpu"}, ValueError, "soft targets"),
        ({"input": X.long()}, TypeError, "torch.int64"),
        ({"input": X[0, 0]}, ValueError, r"shape \(\) has no class axis"),
        ({"input": X[:, :0]}, ValueError, "at least one class"),
        ({"input": X[None], "target": Y[None]}, ValueError, "needs dim"),
        ({"input": X.double(), "backend": "cpu"}, ValueError, "torch.float64"),
        ({"dim": 2}, ValueError, r"\[-2, 2\)"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        xentw.cross_entropy(**{"input": X, "target": Y} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"linear_weight": torch.zeros(4, 5)}, ValueError, r"hidden \(3, 4\), head weight \(4, 5\)"),
        ({"linear_bias": torch.zeros(4)}, ValueError, r"head bias \(4,\)"),
        ({"hidden": X.half()}, TypeError, "hidden is torch.float16, head weight is torch.float32"),
        ({"target": Y[:2]}, ValueError, r"\(3,\) .* \(2,\)"),
    ],
)
def test_bad_projections(arguments, error, message):
    with pytest.raises(error, match=message):
        xentw.linear_cross_entropy(**{"hidden": X, "linear_weight": torch.zeros(5, 4), "target": Y} | arguments)
