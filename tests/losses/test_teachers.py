"""Saved teachers, ensembles, and heads of different sizes."""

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
from xentw.engine.sources import Ensemble
from xentw.engine.terms import DIVERGENCES
from xentw.losses.modules import evaluate_terms

S, T = torch.tensor([[1.0, 0, -1]]), torch.tensor([[0.0, 2, 1]])


@pytest.fixture(params=["held", "fused"])
def source(request):
    return as_projection if request.param == "fused" else lambda logits: logits


def divergence_of(backend, student, teacher, **settings):
    module = xentw.CrossEntropyLoss(backend=backend.name)
    teacher = Ensemble(list(map(backend.move, teacher))) if isinstance(teacher, list) else backend.move(teacher)
    pair = {"second": teacher, "comparison": Comparison(alpha=1.0, **settings)}
    return evaluate_terms(module, backend.move(student), backend.move(torch.tensor([0])), **pair).loss.item()


def test_known_values(backend, source):
    student = torch.tensor([[1.0, 0, 2, -1]], requires_grad=True)
    saved = xentw.TopK(torch.tensor([[0, 2]]), torch.tensor([[0.6, 0.3]]).log())
    loss = backend.distillation_loss(source(student), saved)
    assert loss.item() == pytest.approx(0.310918, abs=2e-6)
    assert gradient_of(loss, student)[0].tolist() == pytest.approx([-0.363117, 0.014038, 0.343914, 0.005164], abs=2e-6)
    ensemble = [source(T), torch.tensor([[2.0, 0, 0]])]
    assert divergence_of(backend, source(S), ensemble) == pytest.approx(0.110296, abs=2e-6)
    padded = torch.tensor([[0.0, 2, 1, 5]])
    assert divergence_of(backend, source(S), source(padded), shared_classes=True) == pytest.approx(0.729908, abs=2e-6)


def random_source(shape, classes, fused):
    shapes = [(*shape, 5), (classes, 5), (classes,)] if fused else [(*shape, classes)]
    leaves = [(torch.randn(size) * (0.7 if fused else 2)).requires_grad_() for size in shapes]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    if fused:
        return xentw.Projection(*leaves), F.linear(*exact), leaves, exact
    return leaves[0], exact[0], leaves, exact


@pytest.mark.parametrize("variant", range(4))
@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize("teacher_kind", ["saved", "ensemble", "other size"])
def test_random_problems_match_float64(backend, teacher_kind, kind, variant):
    seed = 4 * DIVERGENCES.index(kind) + variant
    chance = random.Random(f"{teacher_kind}{seed}")
    shape, classes = chance.choice([((1,), 9), ((13,), 17), ((2, 4), 45)])
    target, options = random_problem(seed + 50, shape, classes)
    temperature = chance.choice([1, 2.5])
    student, logits, leaves, exact = random_source(shape, classes, fused=seed % 4 > 0)
    if teacher_kind == "saved":
        teacher = xentw.top_k(torch.randn(*shape, classes), chance.choice([1, 4]), temperature=temperature)
        is_padding = torch.rand(teacher.classes.shape) < 0.2
        teacher = xentw.TopK(
            teacher.classes.masked_fill(is_padding, -1).int(), teacher.log_probs.masked_fill(is_padding, -math.inf)
        )
        for_the_oracle, teacher = tuple(teacher), backend.move(teacher)
    else:
        sizes = [classes] * 2 if teacher_kind == "ensemble" else [classes + chance.choice([-3, -3, 4])]
        members = [random_source(shape, size, fused=chance.random() < 0.5) for size in sizes]
        for_the_oracle = [member_logits for _, member_logits, _, _ in members]
        teacher = [backend.move(member) for member, _, _, _ in members]
        teacher = Ensemble(teacher) if teacher_kind == "ensemble" else teacher[0]
    pair = {"alpha": chance.choice([0.3, 1]), "jsd_beta": 0.3}
    expected = expected_pair_loss(
        logits, for_the_oracle, target, kind=kind, distillation_temperature=temperature, **pair, **options
    )

    call = {name: backend.move(options.pop(name, None)) for name in ("position_weight", "denominator")}
    comparison = Comparison(divergence=kind, temperature=temperature, shared_classes=True, **pair)
    call |= {"second": teacher, "comparison": comparison}
    with forced(PLANS[seed % 4 - 1]) as plan:
        module = xentw.CrossEntropyLoss(dim=-1, backend=backend.name, **options, **plan).to(backend.device)
        found = evaluate_terms(module, backend.move(student), backend.move(target), **call).loss.cpu()
        upstream = torch.randn(found.shape)
        gradients = torch.autograd.grad(found, leaves, upstream)
    assert_near(found, expected, floor=temperature**2)
    for gradient, right in zip(gradients, torch.autograd.grad(expected, exact, upstream.double()), strict=True):
        assert_near(gradient, right, floor=float(upstream.abs().max()))


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_all_the_classes_saved_are_the_live_teacher(backend, source, kind, dtype):
    torch.manual_seed(0)
    student, teacher = torch.randn(5, 21).to(dtype).requires_grad_(), torch.randn(5, 21) * 3
    options = {"divergence": kind, "distillation_temperature": 2, "reduction": "sum"}
    found = backend.distillation_loss(source(student), xentw.top_k(teacher, 21, temperature=2), **options)
    exact = student.detach().double().requires_grad_()
    options["kind"] = options.pop("divergence")
    expected = expected_pair_loss(exact, teacher, torch.zeros(5, dtype=torch.int64), alpha=1, **options)
    assert_near(found, expected)
    assert_near(gradient_of(found, student), gradient_of(expected, exact), floor=1)


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_a_student_that_is_sure_of_the_saved_classes_keeps_its_precision(backend, source, kind):
    """One less their sum would be 0."""
    student = torch.tensor([[40.0, 39, 0, -1, 1]], requires_grad=True)
    saved = (torch.tensor([[0, 1]]), torch.tensor([[0.5, 0.3]]).log())
    found = backend.distillation_loss(source(student), xentw.TopK(*saved), divergence=kind)
    exact = student.detach().double().requires_grad_()
    expected = expected_pair_loss(exact, saved, torch.tensor([0]), kind=kind, alpha=1)
    assert_near(found, expected, floor=1)
    assert_near(gradient_of(found, student), gradient_of(expected, exact), floor=1)


def test_a_teacher_that_is_sure_to_rounding_gives_a_finite_reverse_kl(backend):
    saved = xentw.top_k(torch.tensor([[50.0, 0, 0]]), 1)
    assert backend.distillation_loss(S, saved, divergence="reverse_kl").isfinite()


@pytest.mark.parametrize(
    ("classes", "probs", "message"),
    [
        ([0, 3], [0.5, 0.2], r"has a class outside \[0, 3\)"),
        ([1, 1], [0.5, 0.2], "has a class twice"),
        ([0, 1], [2.0, 1.0], "add up to more than 1"),
    ],
)
def test_a_bad_saved_teacher_raises_or_gives_nan_unless_it_is_ignored(backend, source, classes, probs, message):
    saved, student = xentw.TopK(torch.tensor([classes]), torch.tensor([probs]).log()), S.clone().requires_grad_()
    ignored = backend.distillation_loss(source(student), saved, torch.tensor([-100]))
    assert (ignored, gradient_of(ignored, student).abs().sum()) == (0, 0)
    if backend.reads_values:
        with pytest.raises(ValueError, match=message):
            backend.distillation_loss(source(student), saved, torch.tensor([0]))
    else:
        loss = backend.distillation_loss(source(student), saved, torch.tensor([0]))
        assert loss.isnan()
        assert gradient_of(loss, student).isnan().all()


def test_a_saved_teacher_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"one more axis of K entries, not shapes \(2,\) and \(2,\)"):
        xentw.distillation_loss(S, xentw.TopK(torch.tensor([0, 1]), torch.zeros(2)))
    with pytest.raises(TypeError, match="classes must be integers"):
        xentw.distillation_loss(S, xentw.TopK(torch.zeros(1, 2), torch.zeros(1, 2)))


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_a_saved_teacher_passes_gradcheck_twice(kind):
    torch.manual_seed(0)
    student, saved = torch.randn(3, 6).double().requires_grad_(), xentw.top_k(torch.randn(3, 6).double(), 2)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: xentw.distillation_loss(x, saved, divergence=kind), student, fast_mode=True)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", ["tensor", "projection", "ensemble"])
def test_top_k_matches_float64_a_chunk_at_a_time(kind):
    torch.manual_seed(0)
    members = [xentw.Projection(torch.randn(3, 20, 4, requires_grad=True), torch.randn(100, 4)) for _ in range(2)]
    probs = [(member.logits().detach().double() / 2).softmax(-1) for member in members]
    given = {"tensor": members[0].logits(), "projection": members[0], "ensemble": Ensemble(members)}[kind]
    with watch_work() as watch:
        found = xentw.top_k(given, 3, temperature=2)
    expected = (sum(probs) / 2 if kind == "ensemble" else probs[0]).log().topk(3)
    assert torch.equal(found.classes, expected.indices)
    assert_near(found.log_probs, expected.values, TOLERANCE[torch.float32])
    assert not found.log_probs.requires_grad
    assert watch.largest <= 6 * 112
    with pytest.raises(ValueError, match="at most the number of classes, 100"):
        xentw.top_k(given, 101)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_top_k_knows_its_rest_and_its_cap(temperature):
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 30) * 9
    given = logits.clone()
    found = xentw.top_k(given, 4, temperature=temperature, softcap=20)
    expected = (20 * (logits.double() / 20).tanh() / temperature).log_softmax(-1).sort(descending=True).values
    assert_near(found.log_probs, expected[..., :4])
    assert_near(found.log_rest, expected[..., 4:].logsumexp(-1))
    assert found.temperature == temperature
    assert torch.equal(given, logits)


def test_a_stored_top_k_keeps_its_rest_and_its_temperature(tmp_path):
    saved = xentw.top_k(T, 2, temperature=2)
    torch.save(saved, tmp_path / "top.pt")
    torch.serialization.add_safe_globals([xentw.TopK])
    loaded = torch.load(tmp_path / "top.pt", weights_only=torch.__version__ >= "2.6")
    assert (len(loaded), loaded.log_rest, loaded.temperature) == (2, saved.log_rest, 2)


def test_distilling_at_another_temperature_than_top_ks_raises():
    with pytest.raises(ValueError, match=r"made at temperature 1\.0, but distillation_temperature is 2\.0"):
        xentw.distillation_loss(S, xentw.top_k(S, 2), distillation_temperature=2)
    same = xentw.distillation_loss(S, xentw.top_k(S, 2, temperature=2), distillation_temperature=2)
    assert same.item() == pytest.approx(0, abs=1e-6)


def test_the_reverse_kl_from_a_sure_teacher_uses_its_true_rest(backend, source):
    student, teacher = S.clone().requires_grad_(), torch.tensor([[16.0, 0, -0.3]])  # a rest of 2e-7
    found = backend.distillation_loss(source(student), xentw.top_k(teacher, 1), divergence="reverse_kl")
    exact = student.detach().double().requires_grad_()
    saved = (torch.tensor([[0]]), teacher.double().log_softmax(1)[:, :1])
    expected = expected_pair_loss(exact, saved, torch.tensor([0]), kind="reverse_kl", alpha=1)
    assert_near(found, expected)
    assert_near(gradient_of(found, student), gradient_of(expected, exact))


def test_an_entry_that_is_masked_after_top_k_joins_the_rest(backend):
    teacher = torch.tensor([[1.0, 0.5, -0.3]])
    masked = xentw.top_k(teacher, 2)
    masked.log_probs[:, 1] = -math.inf
    assert_near(backend.distillation_loss(S, masked), backend.distillation_loss(S, xentw.top_k(teacher, 1)).double())


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize(
    ("classes", "log_probs", "meant"),
    [
        ([0, 2], [math.log(0.6), -9999], [0.6, 0]),
        ([0, 0], [math.log(0.6), -9999], [0.6, 0]),
        ([0, 1, 2], [math.log(0.51), math.log(0.306), math.log(0.204)], [0.5, 0.3, 0.2]),
    ],
    ids=["padded", "padded with its own class", "adding up to 1.02"],
)
def test_other_programs_log_probabilities(backend, kind, classes, log_probs, meant):
    student, classes = S.clone().requires_grad_(), torch.tensor([classes])
    found = backend.distillation_loss(student, xentw.TopK(classes, torch.tensor([log_probs])), divergence=kind)
    exact, saved = student.detach().double().requires_grad_(), (classes, torch.tensor([meant]).double().log())
    expected = expected_pair_loss(exact, saved, torch.tensor([0]), kind=kind, alpha=1)
    assert_near(found, expected, floor=1)
    assert_near(gradient_of(found, student), gradient_of(expected, exact), floor=1)


@pytest.mark.parametrize("kind", ["logits", "projection", "saved"])
def test_a_teacher_and_a_target_from_inference_mode(backend, source, kind):
    def teaching():
        teacher = T.to(backend.device).clone()
        made = {"logits": teacher, "projection": xentw.Projection(teacher, torch.eye(3, device=backend.device))}
        return made.get(kind, xentw.top_k(teacher, 2)), torch.tensor([0], device=backend.device)

    with torch.inference_mode():
        inferred = teaching()
    student = S.clone().requires_grad_()
    found, expected = (backend.distillation_loss(source(student), *given) for given in (inferred, teaching()))
    assert torch.equal(gradient_of(found, student), gradient_of(expected, student))


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_a_teacher_has_a_cap_of_its_own(backend, source, kind):
    found = divergence_of(backend, source(S), source(T), divergence=kind, teacher_softcap=1.5)
    expected = expected_pair_loss(S, 1.5 * (T.double() / 1.5).tanh(), torch.tensor([0]), kind=kind, alpha=1)
    assert found == pytest.approx(expected.item(), abs=2e-6)
