"""What each rank runs in the tests of DTensors."""

import contextlib
import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import ProfilerActivity, profile

import xentw
from tests.support.backends import use_triton_interpreter
from tests.support.counting import watch_work
from tests.support.oracle import TOLERANCE, assert_near, expected_loss, expected_pair_loss, random_problem
from tests.support.plans import PLANS, always_waiting, forced, small_budget
from xentw.engine.projection import plans


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).requires_grad_(tensor.requires_grad)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def collectives_of(step):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as record:
        result = step()
    return result, [event for event in record.events() if event.name.startswith("gloo:")]


def _random_side(chance, mesh, roles, shape, classes, fused, dim):
    """The leaves on one device, and on the mesh."""
    if not fused:
        x = (torch.randn(*shape, classes) * 3).movedim(-1, dim).contiguous().requires_grad_()
        axes = {"classes": dim, "rows": int(dim == 0), "copies": None}
        return [x], [spread(x, mesh, *(Replicate() if axes[role] is None else Shard(axes[role]) for role in roles))]
    leaves = [torch.randn(size).requires_grad_() for size in ((*shape, 4), (classes, 4), (classes,))]
    in_sequence = chance.random() < 0.3  # cut along the positions where the weight is cut along the classes
    of_hidden = [Shard(0) if role == "rows" or (role == "classes" and in_sequence) else Replicate() for role in roles]
    of_weight = [Shard(0) if role == "classes" else Replicate() for role in roles]
    given = [
        spread(leaves[0], mesh, *of_hidden),
        spread(leaves[1], mesh, *of_weight),
        spread(leaves[2], mesh, *of_weight),
    ]
    plain = chance.choice([2, None] + [0] * ("rows" not in roles) + [1] * ("classes" not in roles))
    if plain is not None:
        given[plain] = leaves[plain].detach().requires_grad_()
    return leaves, given


def random_problem_on(mesh, seed, plan):
    chance = random.Random(-seed - 1)
    roles = [chance.choice(["classes", "classes", "rows", "copies"]) for _ in range(mesh.ndim)]
    shape, classes = chance.choice([(1,), (13,), (5, 3)]), chance.choice([2, 4, 6, 37, 2050])
    kind, fused = [None, None, "forward_kl", "reverse_kl", "rdrop"][seed % 5], [chance.random() < 0.4 for _ in "12"]
    dim = len(shape) if kind or fused[0] else chance.randrange(len(shape) + 1)
    target, options = random_problem(seed, shape, classes)
    sides = [_random_side(chance, mesh, roles, shape, classes, fused[side], dim) for side in range(2 if kind else 1)]
    exact = [[leaf.detach().double().requires_grad_() for leaf in leaves] for leaves, _ in sides]
    logits = [F.linear(*side) if len(side) > 1 else side[0] for side in exact]
    sources = [xentw.Projection(*given) if len(given) > 1 else given[0] for _, given in sides]
    leaves, exact = [leaf for _, given in sides for leaf in given], [leaf for side in exact for leaf in side]
    if options["position_weight"] is not None and seed % 2:
        leaves.append(options["position_weight"].requires_grad_())
        exact.append(leaves[-1])
    if not kind and not fused[0] and seed % 3 == 0 and classes < 40:  # the oracle takes each class in turn
        target = torch.randn(logits[0].shape).softmax(dim)
    given = {
        **options,
        **plan,
        "dim": dim,
        "backend": "auto" if target.is_floating_point() else chance.choice(["auto", "auto", "lean", "reference"]),
    }
    if classes < 40 and seed % 16 == 1 and not target.is_floating_point():
        given["backend"] = "triton"
    if options["weight"] is not None and chance.random() < 0.5:
        given["weight"] = spread(options["weight"], mesh, *[Shard(0)] * mesh.ndim)
    on_mesh = spread(target, mesh, *[chance.choice([Shard(0), Replicate()])] * mesh.ndim) if seed % 4 < 2 else target

    if kind == "rdrop":
        found, expected = (
            xentw.rdrop_loss(*sources, on_mesh, alpha=2, **given),
            expected_pair_loss(*logits, target, kind=kind, alpha=2, **options),
        )
    elif kind:
        pair = {"alpha": 0.4, "distillation_temperature": 0.8}
        found = xentw.distillation_loss(*sources, on_mesh, divergence=kind, **pair, **given)
        expected = expected_pair_loss(*logits, target, kind=kind, **pair, **options)
    else:
        call = {name: given.pop(name, None) for name in ("position_weight", "denominator")}
        module = xentw.CrossEntropyLoss(**given)
        found, nll, _, prediction = module.evaluate(sources[0], on_mesh, predict=True, **call)
        expected = expected_loss(logits[0], target, dim=dim, **options)
        if not target.is_floating_point():
            shaping = {name: options[name] for name in ("ignore_index", "temperature", "softcap")}
            assert_near(whole(nll), expected_loss(logits[0], target, dim=dim, reduction="none", **shaping), floor=1)
            kept = target != (-7 if options["ignore_index"] is None else options["ignore_index"])
            assert torch.equal(whole(prediction), logits[0].argmax(dim) * kept)
    assert found.placements == (Replicate(),) * mesh.ndim
    assert_near(found.to_local(), expected, floor=1)
    upstream = torch.randn(found.shape)
    gradients = torch.autograd.grad(found, leaves, spread(upstream, mesh, *found.placements), allow_unused=True)
    wanted = torch.autograd.grad(expected, exact, upstream.double(), allow_unused=True)
    for gradient, right, leaf in zip(gradients, wanted, leaves, strict=True):
        assert (gradient is None) == (right is None)
        if right is not None:
            assert getattr(gradient, "placements", None) == getattr(leaf, "placements", None)
            # A position weight's gradient under a mean is the difference of two losses.
            cancelling = float(expected.detach().abs().max()) if leaf is options["position_weight"] else 1
            assert_near(
                whole(gradient), right, TOLERANCE[torch.float32], max(cancelling, float(upstream.abs().max()), 1)
            )


def random_problems(shape, seeds, rank):
    use_triton_interpreter()
    torch.set_num_threads(1)
    mesh = init_device_mesh("cpu", shape)
    for seed in seeds:
        try:
            with forced(PLANS[seed // 5 % 3]) as plan, always_waiting() if seed % 2 else contextlib.nullcontext():
                random_problem_on(mesh, seed, plan)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return len(seeds)


def known_values(rank):
    mesh, found = init_device_mesh("cpu", (2,)), []
    for row, target in (([2, 0, -1, 1], 3), ([0, -200, -400, 1], 3), ([1, 0, 2, -1, 3], 4)):
        logits, hidden = torch.tensor([row], dtype=torch.float32), torch.ones(1, 1)
        for source in (spread(logits, mesh, Shard(1)), xentw.Projection(hidden, spread(logits.T, mesh, Shard(0)))):
            found.append(xentw.cross_entropy(source, torch.tensor([target]), label_smoothing=0.1).item())
    return found


def other_entry_points(rank):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    x, target = torch.randn(2, 5, 3, 5, requires_grad=True), torch.randint(5, (2, 5, 3))
    masked = x.detach().masked_fill(torch.arange(5) >= 3, -torch.inf).requires_grad_()  # all of one rank's classes
    calls = [
        (x, 3, lambda given: sum(xentw.label_smoothed_nll_loss(given, target, 0.1, 1))),
        (x, 1, lambda given: xentw.spatial_softmax_with_loss(given, target.mT.reshape(2, 3, 5) - 1, scale=2)[1]),
        (x, 3, lambda given: xentw.cross_entropy(given.abs(), target, dim=3, input_kind="probs", label_smoothing=0.1)),
        (x, 3, lambda given: xentw.distillation_loss(given, x.detach().flip(0), dim=3)),
        (x, 3, torch.compile(lambda given: xentw.cross_entropy(given, target, dim=3), backend="eager")),
        (masked, 3, lambda given: xentw.rdrop_loss(given, given * 2, target % 3, dim=3, temperature=0.5)),
    ]
    for leaf, axis, call in calls:
        given = spread(leaf, mesh, Shard(axis))
        found, expected = call(given), call(leaf)
        assert_near(whole(found), expected, floor=1)
        assert_near(whole(torch.autograd.grad(found, given)[0]), torch.autograd.grad(expected, leaf)[0], floor=1)
    summands = DTensor.from_local(x.detach() / 2, mesh, [Partial()])
    assert_near(whole(xentw.cross_entropy(summands, target, dim=3)), F.cross_entropy(x.movedim(3, 1), target))
    given = spread(x, mesh, Shard(3))
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(xentw.cross_entropy(given, target, dim=3), given, create_graph=True)
    return len(calls)


def refusals(rank):
    """The errors of what cannot run over shards of the classes. Over shards of the rows, some of it runs."""
    torch.manual_seed(0)
    mesh, target = init_device_mesh("cpu", (2,)), torch.arange(6)
    hidden, weight, teacher = torch.randn(6, 4), torch.randn(8, 4, requires_grad=True), torch.randn(6, 8)
    logits = spread(hidden @ weight.T, mesh, Shard(1))
    calls = [
        lambda: xentw.distillation_loss(logits, teacher, target, divergence="jsd"),
        lambda: xentw.distillation_loss(logits, xentw.top_k(teacher, 2), target),
        lambda: xentw.token_scores(logits, target),
        lambda: xentw.top_k(logits, 2),
        lambda: xentw.linear_cross_entropy(hidden, spread(weight, mesh, Shard(0)), target, gradient_samples=2),
        lambda: xentw.linear_cross_entropy(hidden, spread(weight, mesh, Replicate()), target, gradient_samples=2),
    ]
    errors = []
    for call in calls:
        with pytest.raises(ValueError, match=r"\w") as caught:
            call()
        errors.append(str(caught.value))
    by_rows = xentw.distillation_loss(spread(hidden @ weight.T, mesh, Shard(0)), teacher, target, divergence="jsd")
    assert_near(whole(by_rows), expected_pair_loss(hidden @ weight.T, teacher, target, kind="jsd", alpha=0.5))
    return errors


def work_with_ignored_rows(rank):
    """The multiplications of this rank's matmuls, with 14 of 20 rows ignored."""
    torch.manual_seed(0)
    mesh, target = init_device_mesh("cpu", (2,)), torch.arange(20).masked_fill(torch.arange(20) >= 6, -100)
    hidden, weight = torch.randn(20, 4, requires_grad=True), torch.randn(30, 4, requires_grad=True)
    hidden, weight = spread(hidden, mesh, Replicate()), spread(weight, mesh, Shard(0))
    with always_waiting(), watch_work() as watch:
        xentw.linear_cross_entropy(hidden, weight, target).backward()
    return watch.multiplications


def collectives(rank):
    """The numbers that each collective of a forward and of a backward pass sends."""
    plans.CPU_BUDGET = small_budget(20)
    torch.manual_seed(0)
    mesh, target = init_device_mesh("cpu", (2,)), torch.arange(60)
    logits, weight, hidden = (torch.randn(shape, requires_grad=True) for shape in ((60, 500), (500, 8), (60, 8)))
    logits, weight = spread(logits, mesh, Shard(1)), spread(weight, mesh, Shard(0))
    options = {"weight": torch.rand(500), "label_smoothing": 0.1, "ignore_index": 1, "z_loss": 0.1}
    steps = {
        "logits": lambda: xentw.cross_entropy(logits, target, **options),
        "pair": lambda: xentw.rdrop_loss(logits, logits * 2, target, **options),
        "projection": lambda: xentw.linear_cross_entropy(spread(hidden, mesh, Replicate()), weight, target, **options),
        "plain hidden states": lambda: xentw.linear_cross_entropy(hidden, weight, target, **options),
    }
    sizes = {}
    for name, step in steps.items():
        loss, forward = collectives_of(step)
        backward = collectives_of(loss.backward)[1]
        sizes[name] = [
            [torch.Size(event.input_shapes[0]).numel() for event in events] for events in (forward, backward)
        ]
    return sizes


def faults(shape, rank):
    """What each fault on the last rank gives: an error's text, or whether the loss is NaN."""
    torch.manual_seed(0)
    plans.CPU_BUDGET = small_budget(2)
    mesh, last = init_device_mesh("cpu", shape), rank == dist.get_world_size() - 1
    logits, weight, target = (
        torch.randn(6, 4, requires_grad=True),
        torch.randn(4, 4, requires_grad=True),
        torch.arange(6) % 4,
    )
    changes = {
        "target": {"target": target.masked_fill(target == 1, 9)},
        "shape": {"target": target[1:]},
        "weight": {"weight": torch.ones(3)},
        "negative": {"position_weight": -torch.ones(6)},
        "nan": {},
    }
    layouts = (
        [[Shard(1)], [Shard(0)], [Replicate()]] if mesh.ndim == 1 else [[Shard(0), Shard(1)], [Replicate(), Shard(1)]]
    )
    outcomes = {}
    for placements, fused, backend, reduction in [
        (p, f, b, r)
        for p in layouts
        for f in (False, True)
        for b, r in (("auto", "mean"), ("auto", "none"), ("lean", "sum"))
    ]:
        for fault, change in changes.items():
            given = spread(logits, mesh, *placements)
            if fused:
                by_row = [Replicate() if placement == Shard(1) else placement for placement in placements]
                by_class = [Shard(0) if placement == Shard(1) else Replicate() for placement in placements]
                given = spread(logits, mesh, *by_row)
            if fault == "nan" and last:
                given.detach().to_local()[-1, -1] = torch.nan
            source = xentw.Projection(given, spread(weight, mesh, *by_class)) if fused else given
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    arguments = {
                        "target": spread(target, mesh, *[Shard(0)] * mesh.ndim) if fault == "weight" else target,
                        **(change if last else {}),
                    }
                    loss = xentw.cross_entropy(source, backend=backend, reduction=reduction, **arguments).sum()
                loss.backward()
                outcome = bool(loss.to_local().isnan())
            except ValueError as error:
                outcome = str(error)
            outcomes[fault, backend, str(placements), fused, reduction] = outcome
    return outcomes


def disagreements(rank):
    """The errors for ranks that hold different things where they must hold the same."""
    torch.manual_seed(0)
    mesh, target = init_device_mesh("cpu", (2,)), torch.arange(3)
    hidden, weight = F.layer_norm(torch.randn(2, 3, 8), (8,)), spread(torch.randn(5, 8), mesh, Shard(0))
    uneven = DTensor.from_local(torch.zeros(3, 3 - rank), mesh, [Shard(1)], shape=(3, 4), stride=(4, 1))
    calls = [
        lambda: xentw.linear_cross_entropy(hidden[rank], weight, target),
        lambda: xentw.linear_cross_entropy(hidden[0, rank:], weight, target[rank:]),
        lambda: xentw.linear_cross_entropy(hidden[0, :, rank:], weight, target),
        lambda: xentw.linear_cross_entropy(hidden[0], weight, target + rank),
        lambda: xentw.cross_entropy(uneven, target),
    ]
    errors = []
    for call in calls:
        with pytest.raises(ValueError, match=r"\w") as caught:
            call()
        errors.append(str(caught.value))
    return errors


def under_tensor_parallelism(rank):
    """torch's own styles, whose outputs are still in flight when the loss gets them."""
    mesh, target = init_device_mesh("cpu", (2,)), torch.arange(6)
    ways = [(False, True), (True, False), (True, True)]
    if torch.__version__ >= "2.10":  # Before, a DTensor straight into the head is wrong under F.cross_entropy too.
        ways.append((False, False))
    for local, fused in ways:
        models = []
        for _ in range(2):
            torch.manual_seed(0)
            models.append(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4), torch.nn.Linear(4, 7)))
        (alone, model), x = models, torch.randn(6, 4)
        head = ColwiseParallel(use_local_output=False)
        parallelize_module(
            model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel(use_local_output=local), "2": head}
        )
        source = xentw.Projection(model[1](model[0](x)), model[2].weight, model[2].bias) if fused else model(x)
        xentw.cross_entropy(source, target, label_smoothing=0.1).backward()
        F.cross_entropy(alone(x), target, label_smoothing=0.1).backward()
        for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_near(found.grad.full_tensor(), expected.grad, floor=1)
    return len(ways)


class Head(torch.nn.Linear):
    def forward(self, hidden, target):
        return xentw.linear_cross_entropy(hidden, self.weight, target, linear_bias=self.bias, label_smoothing=0.1)


class Model(torch.nn.Module):
    def __init__(self, tied):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.body, self.head = torch.nn.Embedding(11, 6), torch.nn.Linear(6, 6), Head(6, 11)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, where):
        hidden = self.body(self.embedding(tokens)).tanh()
        if where == "head":
            return self.head(hidden, tokens.flip(1))
        return hidden if where == "outside" else Head.forward(self.head, hidden, tokens.flip(1))


def under_fsdp(rank):
    """For each layout and place of the loss: "right", or the error."""
    from torch.distributed.fsdp import fully_shard

    mesh, tokens = init_device_mesh("cpu", (2,)), torch.arange(24).view(2, 3, 4) * 7 % 11
    outcomes = {}
    for layout in ("root", "root, resharded", "own head", "tied"):
        alone = Model(layout == "tied")
        alone(tokens.flatten(0, 1), "head").backward()
        for where in ("head", "model", "outside"):
            model = Model(layout == "tied")
            for part in [model.body, model.head] if layout == "own head" else [model.body]:
                fully_shard(part, mesh=mesh)
            fully_shard(model, mesh=mesh, reshard_after_forward=layout == "root, resharded")
            try:
                loss = model(tokens[rank], where)
                (Head.forward(model.head, loss, tokens[rank].flip(1)) if where == "outside" else loss).backward()
            except ValueError as error:
                outcomes[layout, where] = str(error)
                continue
            for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
                assert_near(found.grad.full_tensor(), expected.grad, floor=1)
            outcomes[layout, where] = "right"
    return outcomes
