"""`distillation_loss` and `rdrop_loss`."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import as_projection, gradient_of
from tests.support.counting import watch_work
from tests.support.oracle import TOLERANCE, assert_near, expected_pair_loss, random_problem
from tests.support.plans import PLANS, forced
from xentw.engine.call import Comparison
from xentw.engine.terms import DIVERGENCES
from xentw.losses.modules import evaluate_terms

S, T, Y = torch.tensor([[1.0, 0, -1]]), torch.tensor([[0.0, 2, 1]]), torch.tensor([0])
KINDS = [*DIVERGENCES, "rdrop"]


def pair_loss(backend, kind, first, second, target, distillation_temperature=1.0, **options):
    if kind == "rdrop":
        return backend.rdrop_loss(first, second, target, **options)
    options |= {"divergence": kind, "distillation_temperature": distillation_temperature}
    return backend.distillation_loss(first, second, target, **options)


@pytest.fixture(params=["held", "fused"])
def source(request):
    return as_projection if request.param == "fused" else lambda logits: logits


def test_known_values(backend, source):
    def distilled(*target, **options):
        return backend.distillation_loss(source(S), source(T), *target, distillation_temperature=2, **options).item()

    found = [
        distilled(),
        distilled(divergence="reverse_kl"),
        distilled(Y),
        backend.rdrop_loss(source(S), source(T), Y, alpha=5).item(),
        backend.distillation_loss(source(S), source(T), divergence="jsd").item(),
        backend.distillation_loss(source(S), source(T), divergence="jsd", jsd_beta=0.1).item(),
    ]
    assert found == pytest.approx([0.882058, 1.038882, 0.644832, 7.129290, 0.192842, 0.065748], abs=2e-6)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
def test_random_problems_match_float64(backend, kind, seed):
    with forced(PLANS[seed % 3], class_multiple=256) as plan:
        check_a_random_problem(backend, kind, seed + 12 * KINDS.index(kind), plan)


def check_a_random_problem(backend, kind, seed, plan):
    chance, fused = random.Random(-seed - 1), [seed // 3 % 2, seed // 6 % 2]
    shape, classes = chance.choice([((1,), 2), ((13,), 17), ((2, 4), 301), ((3,), 1031), ((2,), 4500)])
    target, options = random_problem(seed, shape, classes)
    options |= {"alpha": chance.choice([0, 0.3, 1]), "distillation_temperature": chance.choice([1, 2.5])}
    if kind == "jsd":
        options["jsd_beta"] = chance.choice([0.1, 0.5, 0.9])
    sides = []
    for width, projected in zip((5, 8), fused, strict=True):
        shapes = [(*shape, width), (classes, width), (classes,)] if projected else [(*shape, classes)]
        sides.append([(torch.randn(size) * (0.7 if projected else 3)).requires_grad_() for size in shapes])
    exact = [[leaf.detach().double().requires_grad_() for leaf in side] for side in sides]
    sources = [xentw.Projection(*side) if len(side) > 1 else side[0] for side in sides]
    found = pair_loss(backend, kind, *sources, target, dim=-1, **options, **plan)
    logits = [F.linear(*side) if len(side) > 1 else side[0] for side in exact]
    expected = expected_pair_loss(*logits, target, kind=kind, **options)
    assert_near(found, expected, floor=options["distillation_temperature"] ** 2)
    upstream = torch.randn(found.shape)
    gradients = torch.autograd.grad(found, sides[0] + sides[1], upstream, allow_unused=True)
    wanted = torch.autograd.grad(expected, exact[0] + exact[1], upstream.double(), allow_unused=True)
    for gradient, right in zip(gradients, wanted, strict=True):
        assert (gradient is None) == (right is None)
        if right is not None:
            assert_near(gradient, right, floor=float(upstream.abs().max()))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("biases", ["none", "one", "two"])
def test_rdrop_with_one_weight_for_both_sides(backend, plan, reduction, biases):
    torch.manual_seed(0)
    shapes = [(13, 4), (13, 4), (9, 4), *[(9,)] * ["none", "one", "two"].index(biases)]
    leaves = [torch.randn(shape).to(backend.device).requires_grad_() for shape in shapes]
    exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]

    def sides(make, first, second, weight, *biases):
        return make(first, weight, *biases[:1]), make(second, weight, *biases[-1:])

    target, options = torch.arange(13) % 9, {"alpha": 2, "ignore_index": 1, "reduction": reduction}
    found = backend.rdrop_loss(*sides(xentw.Projection, *leaves), target, **options, **plan).sum()
    expected = expected_pair_loss(*sides(F.linear, *exact), target, kind="rdrop", **options).sum()
    wanted = torch.autograd.grad(3 * expected, exact)
    for _ in ("made in the forward pass", "made again"):
        for gradient, right in zip(torch.autograd.grad(3 * found, leaves, retain_graph=True), wanted, strict=True):
            assert_near(gradient, right, floor=1)


@pytest.mark.usefixtures("small_chunks")
def test_rdrop_holds_one_gradient_for_a_shared_weight():
    weight, saved = torch.randn(9, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        xentw.rdrop_loss(*(xentw.Projection(torch.randn(3, 4), weight) for _ in "12"), torch.arange(3))
    assert [tensor.shape for tensor in saved if tensor is not weight].count(weight.shape) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_the_classes_on_another_axis(backend, kind, dtype):
    torch.manual_seed(0)
    first, second = (torch.randn(2, 21, 3).to(dtype).requires_grad_() for _ in range(2))
    exact, target = first.detach().double().requires_grad_(), torch.randint(21, (2, 3))
    found = pair_loss(backend, kind, first, second, target, dim=1, alpha=0.5)
    expected = expected_pair_loss(exact.mT, second.mT, target, kind=kind, alpha=0.5)
    assert_near(found, expected)
    assert_near(gradient_of(found, first), gradient_of(expected, exact))


@pytest.mark.parametrize("kind", KINDS)
def test_fused_float16_is_rounded_after_the_loss_scale(backend, plan, kind):
    torch.manual_seed(0)
    first, second = (torch.randn(4, 9).mul(8).half().requires_grad_() for _ in range(2))
    options = {"alpha": 1.0, "distillation_temperature": 4.0, "position_weight": torch.tensor(1e-7), "reduction": "sum"}
    found = pair_loss(backend, kind, as_projection(first), as_projection(second), torch.arange(4), **options, **plan)
    exact = first.detach().double().requires_grad_()
    expected = expected_pair_loss(exact, second, torch.arange(4), kind=kind, **options)
    assert_near(gradient_of(found * 1e7, first), gradient_of(expected * 1e7, exact), 2 * TOLERANCE[torch.float16])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("masked", [-math.inf, -1e30])
def test_classes_that_both_sides_mask_add_nothing(backend, source, kind, masked):
    torch.manual_seed(0)
    first, second = torch.randn(2, 5, requires_grad=True), torch.randn(2, 5)
    wide = [F.pad(side, (1100, 3), value=masked) for side in (first, second)]
    found = pair_loss(backend, kind, *map(source, wide), torch.tensor([1100, 1104]), alpha=0.5)
    expected = expected_pair_loss(first, second, torch.tensor([0, 4]), kind=kind, alpha=0.5)
    assert_near(found, expected)
    assert_near(gradient_of(found, first), gradient_of(expected, first), floor=1)


def test_a_class_that_only_the_teacher_masks(backend, source):
    student, teacher = torch.zeros(1, 3, requires_grad=True), torch.tensor([[0, 0, -math.inf]])
    forward = backend.distillation_loss(source(student), source(teacher))
    assert forward.item() == pytest.approx(math.log(1.5))
    assert gradient_of(forward, student)[0].tolist() == pytest.approx([-1 / 6, -1 / 6, 1 / 3])
    assert backend.distillation_loss(source(student), source(teacher), divergence="reverse_kl") == math.inf
    unused = backend.distillation_loss(source(student), source(teacher), Y, divergence="reverse_kl", alpha=0)
    assert unused.item() == pytest.approx(math.log(3))
    assert gradient_of(unused, student)[0].tolist() == pytest.approx([-2 / 3, 1 / 3, 1 / 3])


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_on_the_second_side_shows_unless_it_is_ignored(backend, source, kind):
    first, second = torch.zeros(3, 4, requires_grad=True), torch.zeros(3, 4)
    second[:2, 1] = math.nan
    found = pair_loss(backend, kind, source(first), source(second), torch.tensor([0, -100, 2]), reduction="none")
    gradient = gradient_of(found.sum(), first)
    assert found.isnan().tolist() == gradient.isnan().all(1).tolist() == [True, False, False]
    assert (found[1], gradient[1].abs().sum()) == (0, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fused", [False, True])
def test_each_term_is_told_apart(backend, kind, fused):
    torch.manual_seed(0)
    first, second, target = torch.randn(5, 7), torch.randn(5, 7), torch.tensor([0, 1, 2, 3, 6])
    options = {"weight": torch.rand(7), "ignore_index": 1, "label_smoothing": 0.1, "reduction": "none"}
    module = xentw.CrossEntropyLoss(**options, backend=backend.name).to(backend.device)
    sides = [side.to(backend.device) for side in (first, second)]
    sides[0] = xentw.Projection(sides[0], torch.eye(7, device=backend.device)) if fused else sides[0]
    student, other = sides
    comparison = Comparison(symmetric=True, alpha=0.25) if kind == "rdrop" else Comparison(divergence=kind, alpha=0.25)
    found = evaluate_terms(
        module, student, target.to(backend.device), entropy=True, second=other, comparison=comparison
    )
    assert_near(found.entropy, torch.special.entr(first.softmax(1)).sum(1) * (target != 1))
    own, whole = (expected_pair_loss(first, second, target, kind=kind, alpha=alpha, **options) for alpha in (0, 1))
    assert_near(found.cross_entropy, own)
    assert_near(found.divergence, whole - own if kind == "rdrop" else whole, floor=1)
    assert_near(found.nll, F.cross_entropy(first, target, ignore_index=1, reduction="none"))
    if kind == "rdrop":
        assert_near(found.second_nll, F.cross_entropy(second, target, ignore_index=1, reduction="none"))


def test_rdrops_divergence_alone(backend, source):
    first, module = S.clone().requires_grad_(), xentw.CrossEntropyLoss(backend=backend.name)
    comparison = Comparison(symmetric=True, alpha=5, with_cross_entropy=False)
    scores, target, second = map(backend.move, (source(first), Y, T))
    found = evaluate_terms(module, scores, target, second=second, comparison=comparison).loss
    whole, own = (expected_pair_loss(first, T, Y, kind="rdrop", alpha=alpha) for alpha in (5, 0))
    assert_near(found, whole - own)
    assert_near(gradient_of(found, first), gradient_of(whole - own, first))


@pytest.mark.parametrize("kind", KINDS)
def test_float64_passes_gradcheck_twice(kind):
    target, options = random_problem(5, (4,), 5)
    first, second = (torch.randn(4, 5).double().requires_grad_(wanted) for wanted in (True, kind == "rdrop"))
    loss = (
        xentw.rdrop_loss
        if kind == "rdrop"
        else lambda *given, **options: xentw.distillation_loss(*given, divergence=kind, **options)
    )
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *sides: loss(*sides, target, **options), (first, second), fast_mode=True)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("loss", "matmuls"), [(xentw.distillation_loss, 4), (xentw.rdrop_loss, 6)])
def test_neither_sides_logits_are_ever_whole(loss, matmuls):
    sides = [
        xentw.Projection(torch.randn(60, 8, requires_grad=True), torch.randn(100, 8, requires_grad=True)) for _ in "12"
    ]
    with watch_work() as watch:
        loss(*sides, torch.arange(60)).backward()
    assert watch.multiplications == matmuls * 60 * 100 * 8
    assert watch.largest <= 100 * 8


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"alpha": 1.5}, ValueError, r"alpha must be in \[0, 1\]"),
        ({"divergence": "rdrop"}, ValueError, "forward_kl, reverse_kl, jsd.*not 'rdrop'"),
        ({"divergence": "jsd", "jsd_beta": 1}, ValueError, "jsd_beta must be between 0 and 1"),
        ({"distillation_temperature": 0}, ValueError, "distillation_temperature must be finite and above 0"),
        ({"teacher": torch.zeros(1, 4)}, ValueError, r"\(1, 3\) and \(1, 4\)"),
        ({"teacher": T.double()}, TypeError, "float64"),
        ({"teacher": T.to("meta")}, ValueError, "one device"),
        ({"smoothing": 0.1}, TypeError, "'smoothing' is not an option"),
        ({"target": None, "label_smoothing": 2}, ValueError, "label_smoothing"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        xentw.distillation_loss(**{"student": S, "teacher": T, "target": Y} | arguments)
