"""`gradient_samples`."""

import math
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.support.backends import Backend, gradient_of
from tests.support.counting import launches_of, watch_work
from tests.support.oracle import TOLERANCE, assert_near, expected_loss, expected_pair_loss, random_problem
from tests.support.plans import always_waiting, forced
from xentw.engine.terms import DIVERGENCES

CLASSES, WIDTH, ROWS = 24, 3, 4


def head(dtype=torch.float32, classes=CLASSES):
    """Numbers whose logits even 16 bits hold exactly."""
    shapes = {(ROWS, WIDTH): 2, (classes, WIDTH): 4, (classes,): 8}
    return [(torch.randint(-4, 5, shape) / scale).to(dtype).requires_grad_() for shape, scale in shapes.items()]


class Problem:
    """Each copy of the rows draws by itself, so one call on many copies gives the mean of that many draws."""

    def __init__(self, backend, seed, dtype=torch.float32, autocast=None, teacher=False, loss_scale=1.0):
        self.backend, self.autocast, self.loss_scale = backend, autocast, loss_scale
        self.target, self.options = random_problem(seed, (ROWS,), CLASSES)
        self.target[0] = 0
        self.options["label_smoothing"] = min(self.options["label_smoothing"], 0.3)
        self.leaves = head(dtype)
        exact = [leaf.detach().double().requires_grad_() for leaf in self.leaves]
        self.teacher, self.pair = None, {}
        if teacher:
            self.teacher = xentw.top_k(torch.randn(ROWS, CLASSES) * 2, 3)
            self.pair = {"alpha": 0.7, "distillation_temperature": random.Random(seed).choice([1.0, 2.0])}
            self.kind = DIVERGENCES[seed % len(DIVERGENCES)]
            self.loss = expected_pair_loss(
                F.linear(*exact), tuple(self.teacher), self.target, kind=self.kind, **self.pair, **self.options
            )
        else:
            self.loss = expected_loss(F.linear(*exact), self.target, **self.options)
        self.exact = gradient_of(self.loss.sum(), *exact)

    def mean_of(self, copies, samples=4):
        hidden, weight, bias = self.leaves
        options = self.options | {"gradient_samples": samples}
        # The copies' gradients are added up outside the loss, in float32.
        rows = hidden.detach().expand(copies, -1, -1).clone().requires_grad_()
        student, target = xentw.Projection(rows, weight, bias), self.target.expand(copies, -1)
        with torch.autocast(self.backend.device, self.autocast, enabled=self.autocast is not None):
            if self.teacher is None:
                loss = self.backend.cross_entropy(student, target, **options)
            else:
                teacher = xentw.TopK(*(part.expand(copies, -1, -1) for part in self.teacher))
                loss = self.backend.distillation_loss(
                    student, teacher, target, divergence=self.kind, **self.pair, **options
                )
        is_divided = options["reduction"] == "mean" and options["denominator"] is None
        loss = loss.sum() if is_divided else loss.sum() / copies
        assert_near(loss, self.loss.sum(), 1e-5, floor=1)
        of_rows, *of_head = gradient_of(loss * self.loss_scale, rows, weight, bias)
        return [gradient.double() / self.loss_scale for gradient in (of_rows.double().sum(0), *of_head)]

    def error(self, copies, repeats):
        """The root mean square of the relative error of a mean of `copies` draws."""
        total = 0.0
        for _ in range(repeats):
            for found, exact in zip(self.mean_of(copies), self.exact, strict=True):
                total += ((found - exact).square().sum() / exact.square().sum()).item()
        return math.sqrt(total / (3 * repeats))


PRECISIONS = [
    {"dtype": torch.bfloat16},
    {"dtype": torch.float16, "loss_scale": 128.0},
    {"autocast": torch.bfloat16},
    {"autocast": torch.float16, "loss_scale": 128.0},
]


@pytest.mark.parametrize("seed", range(12, 30))
@pytest.mark.parametrize("teacher", [False, True])
def test_thousands_of_draws_leave_no_bias(seed, teacher):
    problem = Problem(Backend("cpu" if seed % 2 else "lean", "cpu"), seed, teacher=teacher)
    assert problem.error(4096, 2) < 3 * problem.error(1, 8) / math.sqrt(4096)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("name", ["lean", "cpu"])
def test_in_16_bits_sixteen_times_the_draws_leave_a_quarter_of_the_error(name, precision):
    problem = Problem(Backend(name, "cpu"), 1, **precision)
    assert 1.8 < problem.error(4, 4) / problem.error(64, 3) < 9


def assert_draws_as_plain_torch_does(backend, seed, tolerance, **variant):
    """So the tests of bias speak for the backends that are too slow here to draw thousands of times."""
    problem, results = Problem(backend, seed, **variant), []
    for name in (backend.name, "lean"):
        problem.backend = backend._replace(name=name)
        torch.manual_seed(seed)
        results.append(problem.mean_of(1))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, tolerance)


@pytest.mark.parametrize("seed", range(12, 20))
def test_every_backend_draws_the_same_sample(compiled_backend, seed):
    assert_draws_as_plain_torch_does(compiled_backend, seed, 1e-5, teacher=seed % 4 < 2)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_every_backend_draws_the_same_sample_in_16_bits(compiled_backend, precision):
    tolerance = 4 * TOLERANCE[precision.get("dtype", torch.float32)]  # Plain torch rounds four times.
    assert_draws_as_plain_torch_does(compiled_backend, 1, max(tolerance, 1e-5), **precision)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_teachers_padding_and_ignored_rows_change_nothing(compiled_backend, softcap):
    hidden, weight, _ = head()
    saved = xentw.top_k(torch.randn(ROWS, CLASSES), 3)
    target = torch.tensor([0, -100, 2, 3])

    def gradients(hidden, classes, log_probs):
        torch.manual_seed(0)
        options = {"label_smoothing": 0.1, "softcap": softcap, "gradient_samples": 8}
        student, teacher = xentw.Projection(hidden, weight), xentw.TopK(classes, log_probs)
        return gradient_of(compiled_backend.distillation_loss(student, teacher, target, **options), hidden, weight)

    expected = gradients(hidden, saved.classes, saved.log_probs)
    classes = torch.cat([saved.classes, saved.classes[:, :1], torch.full((ROWS, 1), 5)], 1)
    log_probs = F.pad(saved.log_probs, (0, 2), value=-math.inf)
    hidden.data[1], classes[1], log_probs[1] = math.nan, -7, math.nan
    for found, exact in zip(gradients(hidden, classes, log_probs), expected, strict=True):
        assert_near(found, exact)


def test_a_faulty_teacher_spoils_the_gradient_as_it_does_the_loss(compiled_backend):
    hidden, weight, _ = head()
    twice = xentw.TopK(torch.zeros(ROWS, 2, dtype=torch.int64), torch.full((ROWS, 2), -1.0))
    if compiled_backend.reads_values:
        compiled_backend = compiled_backend._replace(name="lean")  # The others raise an error.
    student = xentw.Projection(hidden, weight)
    loss = compiled_backend.distillation_loss(student, twice, torch.arange(ROWS), gradient_samples=2)
    assert loss.isnan()
    assert gradient_of(loss, hidden).isnan().all()


@pytest.mark.parametrize("plan", ["chunks", "kept rows", "strides"])
def test_chunks_kept_rows_and_strides_do_not_change_the_sample(compiled_backend, plan):
    hidden, weight, bias = head()
    saved, target = xentw.top_k(torch.randn(ROWS, CLASSES), 3), torch.tensor([0, -100, 2, 3])

    def gradients(*tensors):
        torch.manual_seed(0)
        options = {"label_smoothing": 0.1, "gradient_samples": 4, "reduction": "none"}
        losses = compiled_backend.distillation_loss(xentw.Projection(*tensors), saved, target, **options)
        return gradient_of(losses, hidden, weight, bias, upstream=torch.tensor([1, math.nan, 2, 3]))

    expected = gradients(hidden, weight, bias)
    tensors = (hidden.T.contiguous().T, weight.T.contiguous().T) if plan == "strides" else (hidden, weight)
    with {"chunks": forced("sample", rows=2), "kept rows": always_waiting(), "strides": nullcontext()}[plan]:
        for found, exact in zip(gradients(*tensors, bias), expected, strict=True):
            assert_near(found, exact)


@pytest.mark.parametrize(("has_teacher", "most"), [(False, 32), (True, 44)])
def test_a_triton_step_takes_few_launches_and_never_waits(has_teacher, most):
    hidden, weight, _ = head(torch.bfloat16)
    student, saved = xentw.Projection(hidden, weight), xentw.top_k(torch.randn(ROWS, CLASSES), 3)
    target = torch.arange(ROWS)
    options = {"weight": torch.rand(CLASSES), "ignore_index": 1, "label_smoothing": 0.1, "reduction": "sum"}
    options |= {"gradient_samples": 4, "backend": "triton"}
    loss = partial(xentw.distillation_loss, student, saved) if has_teacher else partial(xentw.cross_entropy, student)
    work = launches_of(lambda: gradient_of(loss(target, **options), hidden, weight))
    assert not {"item", "_local_scalar_dense", "nonzero", "is_nonzero"} & {*work}
    assert len(work) <= most, work


def test_as_many_samples_as_classes_give_the_exact_gradient(backend):
    problem = Problem(backend, 3)
    for found, exact in zip(problem.mean_of(1, samples=CLASSES), problem.exact, strict=True):
        assert_near(found, exact, TOLERANCE[torch.float32], floor=1)


def weight_gradient(backend, leaves, **options):
    _, weight, _ = leaves
    loss = backend.cross_entropy(xentw.Projection(*leaves), torch.arange(ROWS), gradient_samples=2, **options)
    return gradient_of(loss, weight)


def test_draws_follow_the_generator(backend):
    leaves = head()
    torch.manual_seed(5)
    first = weight_gradient(backend, leaves)
    generator = torch.cuda if backend.device == "cuda" else torch
    state = generator.get_rng_state()
    second = weight_gradient(backend, leaves)
    assert not torch.equal(first, second)
    torch.manual_seed(5)
    assert torch.equal(weight_gradient(backend, leaves), first)
    generator.set_rng_state(state)  # as a resumed run does
    assert torch.equal(weight_gradient(backend, leaves), second)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((600, 16), (5000, 16), (5000,))]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(1)
            options = {"label_smoothing": 0.1, "gradient_samples": 16}
            loss = xentw.cross_entropy(xentw.Projection(*leaves), torch.arange(600), **options)
            results.append(gradient_of(loss, *leaves))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("waits", [False, True])
def test_a_nan_reaches_the_gradient_unless_its_row_is_ignored(backend, bad, waits):
    hidden, weight, bias = leaves = head()
    hidden.data[1] = bad
    for second_target, is_finite in ((1, False), (-100, True)):
        with always_waiting() if waits else torch.enable_grad():
            target = torch.tensor([0, second_target, 2, 3])
            loss = backend.cross_entropy(xentw.Projection(*leaves), target, label_smoothing=0.1, gradient_samples=2)
        assert [bool(g.isfinite().all()) for g in gradient_of(loss, hidden, weight, bias)] == [is_finite] * 3


def test_an_overflowing_loss_scale_shows(backend):
    leaves = head(torch.float16)
    loss = backend.cross_entropy(xentw.Projection(*leaves), torch.arange(ROWS), gradient_samples=2)
    assert not any(gradient.isfinite().all() for gradient in gradient_of(loss * 2.0**30, *leaves))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("frozen", [False, True])
def test_one_matmul_and_a_chunk(frozen):
    hidden, weight = torch.randn(60, 8, requires_grad=True), torch.randn(100, 8, requires_grad=not frozen)
    with watch_work() as watch:
        xentw.linear_cross_entropy(hidden, weight, torch.arange(60), label_smoothing=0.1, gradient_samples=2).backward()
    assert watch.multiplications == 60 * 100 * 8
    assert watch.largest <= weight.numel()
    assert hidden.grad.any()


def test_no_kept_row_gives_zeros(backend):
    leaves = head()
    options = {"label_smoothing": 0.1, "gradient_samples": 2}
    with always_waiting():
        loss = backend.cross_entropy(xentw.Projection(*leaves), torch.full((ROWS,), -100), **options)
    assert not any(gradient.any() for gradient in gradient_of(loss, *leaves))


def test_a_compiled_call_draws_as_an_eager_one_does():
    torch.compiler.reset()
    hidden, weight, _ = head()

    def loss(hidden, weight):
        return xentw.linear_cross_entropy(hidden, weight, torch.arange(ROWS), gradient_samples=2)

    results = []
    for function in (loss, torch.compile(loss, backend="aot_eager")):
        function(hidden, weight)
        torch.manual_seed(1)
        results.append([gradient_of(function(hidden, weight), weight) for _ in range(2)])
    assert all(map(torch.equal, *results))


def test_what_cannot_be_sampled_says_why():
    hidden, weight, _ = head()
    fused, logits, target = xentw.Projection(hidden, weight), hidden @ weight.T, torch.arange(ROWS)
    options = {"gradient_samples": 2}

    def loss(hidden):
        return xentw.linear_cross_entropy(hidden, weight, target, **options)

    calls = {
        "the input is logits": lambda: xentw.cross_entropy(logits, target, **options),
        "saved as a TopK works": lambda: xentw.distillation_loss(fused, logits, target, **options),
        "live scores": lambda: xentw.rdrop_loss(fused, fused, target, **options),
        "soft targets": lambda: xentw.cross_entropy(fused, logits.detach().softmax(1), **options),
        "torch.func": lambda: torch.func.grad(loss)(hidden),
    }
    for reason, call in calls.items():
        with pytest.raises(ValueError, match=f"gradient_samples cannot serve this call: .*{reason}"):
            call()
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(loss(hidden), hidden, create_graph=True)
    with torch.no_grad():  # as in validation
        assert_near(xentw.cross_entropy(logits, target, **options), F.cross_entropy(logits, target))
