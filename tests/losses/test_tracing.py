"""Tools that record a loss, or run it without values. What they record must be right on new inputs."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import xentw
from tests.support.backends import gradient_of
from tests.support.family import FAMILY, inputs, results
from tests.support.oracle import assert_near
from xentw.engine import operators
from xentw.engine.arranging import arrange
from xentw.engine.call import Call, Comparison
from xentw.kernels import trial

P, Y = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), torch.tensor([3])
NAMES = [name for name in FAMILY if name != "module"]  # whose weights are constants of the test


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def positional(function):
    return lambda *tensors: function(SimpleNamespace(**dict(zip(vars(inputs(1)), tensors, strict=True))))


def other_values(rows):
    return [tensor.detach().flip(-1) for tensor in vars(inputs(rows)).values()]


RECORDERS = {
    "make_fx": lambda function, examples: make_fx(function)(*examples),
    "make_fx on fakes": lambda function, examples: make_fx(function, tracing_mode="fake")(*examples),
    "export": lambda function, examples: torch.export.export(Wrapped(function), tuple(examples)).module(),
    "jit.trace": lambda function, examples: torch.jit.trace(function, tuple(examples), check_trace=False),
}


@pytest.mark.host
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", ["every option", "spatial", "fused", "fused, none", "rdrop, fused", "token scores, fused"]
)
@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recorded_loss_has_its_values_and_gradients(recorder, name):
    function = positional(FAMILY[name])
    names, examples = list(vars(inputs(1))), other_values(6)
    recorded = RECORDERS[recorder](function, examples)
    found = results(lambda t: recorded(*(getattr(t, name) for name in names)), inputs(6))
    for value, expected in zip(found, results(FAMILY[name], inputs(6)), strict=True):
        assert_near(value, expected, floor=1)


def distilled(t, teacher, **options):
    return xentw.distillation_loss(xentw.Projection(t.logits, t.matrix), teacher, t.target, **options)


def times_its_details(t):
    found = xentw.CrossEntropyLoss(dim=-1, backend="reference").evaluate(t.logits, t.target)
    return found.loss * found.nll.mean()


def masked(t):
    return t.logits.index_fill(-1, torch.tensor([0]), -torch.inf)


CUTS = {
    "a scale": FAMILY["spatial"],
    "a teacher": FAMILY["distillation"],
    "a fused teacher": lambda t: distilled(t, xentw.Projection(t.logits.flip(0), t.matrix.T, t.matrix[0])),
    "a teacher in plain torch": lambda t: xentw.distillation_loss(
        t.logits, t.logits.flip(0), t.target, dim=-1, backend="reference"
    ),
    "a teacher under vmap": lambda t: torch.vmap(xentw.distillation_loss)(t.logits, t.logits.flip(0), t.target),
    "the details": times_its_details,
    "an infinite divergence": lambda t: xentw.rdrop_loss(masked(t), t.logits, t.target, dim=-1, backend="reference"),
    "an infinite focal loss": lambda t: xentw.cross_entropy(
        masked(t), t.target, dim=-1, label_smoothing=0.1, focal_gamma=2, backend="reference"
    ),
}


@pytest.mark.host
@pytest.mark.parametrize("name", CUTS)
def test_gradients_stay_cut_where_make_fx_drops_detach(name):
    """It does so by default from torch 2.14 on, and 2.13 is made to here."""
    as_alias = {torch.ops.aten.detach.default: torch.ops.aten.alias.default} if torch.__version__ >= "2.13" else {}
    recorded = make_fx(positional(CUTS[name]), as_alias)(*other_values(6))
    found = results(lambda t: recorded(*vars(t).values()), inputs(6))
    for value, expected in zip(found[1:], results(CUTS[name], inputs(6))[1:], strict=True):
        assert_near(value, expected, floor=1)


@pytest.mark.parametrize("name", NAMES)
def test_a_recorded_backward_pass(name):
    step = positional(lambda t: results(FAMILY[name], t))
    examples = [tensor.requires_grad_(index < 2) for index, tensor in enumerate(other_values(6))]
    found = make_fx(step)(*examples)(*vars(inputs(6)).values())
    for value, expected in zip(found, results(FAMILY[name], inputs(6)), strict=True):
        assert_near(value, expected, floor=1)


@pytest.mark.parametrize("name", ["every option", "fused"])
def test_a_backward_pass_that_alone_is_recorded(name):
    tensors = inputs(6)
    loss = FAMILY[name](tensors)
    recorded = make_fx(lambda upstream: torch.autograd.grad(loss, tensors.logits, upstream))(torch.tensor(1.0))
    assert_near(recorded(torch.tensor(3.0))[0], results(FAMILY[name], inputs(6))[1], floor=1)


def test_make_fx_records_the_fused_kernels(backend):
    arguments = torch.zeros(2, 3), torch.zeros(4, 3), torch.tensor([0, 1])
    recorded = make_fx(lambda *given: backend.linear_cross_entropy(*given))(*arguments)
    assert recorded(*arguments).item() == pytest.approx(1.386294)


def test_a_recorded_loss_refuses_tensors_that_do_not_fit():
    recorded = make_fx(lambda x, y, w: xentw.cross_entropy(x, y, weight=w))(P, Y, torch.ones(4))
    with pytest.raises(ValueError, match="target must be integers of shape"):
        recorded(P.expand(9, 4), Y, torch.ones(4))
    with pytest.raises(ValueError, match="each of 4 classes, not 2"):
        recorded(P, Y, torch.ones(2))


def smoothed(backend, fused):
    def loss(logits, target):
        source = xentw.Projection(logits, torch.eye(4)) if fused else logits
        return backend.cross_entropy(source, target, label_smoothing=0.2)

    return Wrapped(loss)


@pytest.mark.parametrize("fused", [False, True])
def test_export_keeps_the_gradient(backend, fused):
    exported, logits = (
        torch.export.export(smoothed(backend, fused), (P * 0, Y * 0)).module(),
        P.clone().requires_grad_(),
    )
    result = exported(logits, Y)
    assert result.item() == pytest.approx(1.034647)
    assert gradient_of(result, logits)[0].tolist() == pytest.approx([0.05, 0.15, 0.25, -0.45])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")  # the older exporter's
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(backend, fused, dynamo, tmp_path):
    from onnx.reference import ReferenceEvaluator

    path = str(tmp_path / "loss.onnx")
    torch.onnx.export(smoothed(backend, fused).eval(), (P * 0, Y * 0), path, input_names=["x", "y"], dynamo=dynamo)
    assert ReferenceEvaluator(path).run(None, {"x": P.numpy(), "y": Y.numpy()})[0] == pytest.approx(1.034647)


@pytest.mark.parametrize("name", NAMES)
def test_meta_and_fake_tensors_give_the_shapes(name):
    expected = [(value.shape, value.dtype) for value in results(FAMILY[name], inputs(6))]
    assert [(value.shape, value.dtype) for value in results(FAMILY[name], inputs(6, "meta"))] == expected
    with FakeTensorMode():
        assert [(value.shape, value.dtype) for value in results(FAMILY[name], inputs(6))] == expected


def test_a_fake_gpu_runs_no_trial(monkeypatch):
    monkeypatch.setattr(trial, "failure", lambda *_: pytest.fail("the trial would read memory that does not exist"))
    with FakeTensorMode():
        logits, target = torch.empty(3, 9, device="cuda"), torch.empty(3, dtype=torch.int64, device="cuda")
        assert xentw.cross_entropy(logits, target).device.type == "cuda"


@pytest.mark.parametrize("name", ["every option", "fused", "distillation", "token scores, fused", "top k"])
def test_torch_func_forward_mode_and_batched_gradients(name):
    tensors = inputs(3)

    def loss(logits):
        return FAMILY[name](SimpleNamespace(**vars(tensors) | {"logits": logits})).sum()

    logits = tensors.logits.detach()
    expected = results(FAMILY[name], tensors)[1] / 3
    assert_near(torch.func.vmap(torch.func.grad(loss))(logits[None])[0], expected, floor=1)
    assert_near(torch.autograd.functional.jacobian(loss, logits, vectorize=True), expected, floor=1)
    assert_near(gradient_of(checkpoint(loss, tensors.logits, use_reentrant=False), tensors.logits), expected, floor=1)
    with torch.autograd.forward_ad.dual_level():
        tangent = torch.autograd.forward_ad.unpack_dual(
            loss(torch.autograd.forward_ad.make_dual(logits, logits))
        ).tangent
    assert_near(tangent, (expected * logits).sum(), floor=1)


@pytest.mark.parametrize("kind", ["rows", "planes", "fused", "pair", "fused pair"])
def test_opcheck(kind):
    t = inputs(3)
    first = xentw.Projection(t.logits, t.matrix) if "fused" in kind else t.logits
    first = t.logits.detach().mT.contiguous().mT.requires_grad_() if kind == "planes" else first
    call = Call(target=t.target, dim=-1, weight=t.weight, position_weight=t.position_weight, ignore_index=1)
    call.label_smoothing, call.predict, second = 0.1, True, None
    if "pair" in kind:
        call.comparison, call.recompute, second = Comparison(symmetric=True), True, inputs(3).logits
    arguments = operators.flatten(call, arrange(call, first, second))
    torch.library.opcheck(torch.ops.xentw.loss.default, tuple(arguments))
    with torch.no_grad():
        results = operators.present(operators.RESULT_NAMES, torch.ops.xentw.loss.default(*arguments))
    detached = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
    known = [results.get(name) for name in operators.KNOWN_NAMES]
    torch.library.opcheck(torch.ops.xentw.gradients.default, (*detached, *known, torch.tensor(2.0)))


@pytest.mark.parametrize("rows", [3, 9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_recorded_projection_in_16_bits_holds_logits_only_while_they_are_few(dtype, rows):
    t = inputs(rows)
    hidden, weight = (leaf.detach().to(dtype).requires_grad_() for leaf in (t.logits, t.matrix))
    hidden.data[t.target == 1] = torch.nan

    def step(hidden, weight):
        return gradient_of(xentw.linear_cross_entropy(hidden, weight, t.target, ignore_index=1), hidden, weight)

    recorded = make_fx(step)(hidden, weight)
    assert ("aten.mm" in recorded.code) == (rows == 3)
    for found, expected in zip(recorded(hidden, weight), step(hidden, weight), strict=True):
        assert_near(found, expected, floor=1)
