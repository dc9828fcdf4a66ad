"""The manual's formulas in float64, one position at a time, sharing no code with xentw. And random problems for it."""

import random

import torch

# For a result of this dtype, as a share of the largest expected value: a few roundings of float32, or one of its own.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 2**-11 + 3e-6, torch.bfloat16: 2**-8 + 3e-6}


def assert_near(found, expected, tolerance=None, floor=0.0):
    """`floor` is the size of the terms that cancel in a small result."""
    assert found.shape == expected.shape
    scale = max(float(expected.detach().abs().max()) if expected.numel() else 0, floor)
    limit = (tolerance or TOLERANCE[found.dtype]) * scale
    torch.testing.assert_close(found.detach().cpu().double(), expected.detach().double(), rtol=0, atol=limit)


def capped(scores, softcap):
    return scores if softcap is None else softcap * (scores / softcap).tanh()


def _position(row, y, w, pad, e, convention, prior, temperature, focal_gamma, z_loss, input_kind):
    if input_kind == "probs":
        row = row.clamp(min=1e-20).log()
    nll = -(row / temperature).log_softmax(0) if input_kind == "logits" or temperature != 1 else -row
    count = len(row)
    nonpad = torch.arange(count) != pad
    if convention == "nonpad":
        loss = w[y] * ((1 - e) * nll[y] + e * (prior * nll)[nonpad].sum() / prior[nonpad].sum())
    elif convention == "weighted":
        loss = (1 - e) * w[y] * nll[y] + e * (w * nll)[nonpad].sum() / w[nonpad].sum()
    elif convention == "fairseq":
        loss = w[y] * ((1 - e - e / (count - 1)) * nll[y] + e / (count - 1) * nll.sum())
    else:
        loss = (1 - e) * w[y] * nll[y] + e / count * (w * nll).sum()
    if focal_gamma:
        loss = loss * (1 - (-nll[y]).exp()) ** focal_gamma
    return loss + z_loss * w[y] * (row / temperature).logsumexp(0) ** 2


def expected_loss(
    input,
    target,
    *,
    weight=None,
    position_weight=None,
    ignore_index=-100,
    reduction="mean",
    denominator=None,
    label_smoothing=0.0,
    convention="nonpad",
    smoothing_prior=None,
    temperature=1.0,
    softcap=None,
    focal_gamma=0.0,
    z_loss=0.0,
    dim=-1,
    input_kind="logits",
):
    scores = capped(input.double().movedim(dim, -1), softcap)
    shape, count = scores.shape[:-1], scores.shape[-1]
    w, prior = (torch.ones(count).double() if v is None else v.double() for v in (weight, smoothing_prior))
    pad = -1 if ignore_index is None else ignore_index
    factors = (torch.ones(()) if position_weight is None else position_weight).double().expand(shape).flatten()
    if target.is_floating_point():
        mixtures = [dict(enumerate(row)) for row in target.double().movedim(dim, -1).reshape(-1, count)]
    else:
        mixtures = [{y: 1.0} for y in target.flatten().tolist()]
    settings = (w, pad, label_smoothing, convention, prior, temperature, focal_gamma, z_loss, input_kind)
    losses, divisor = [], 0.0
    for row, mixture, factor in zip(scores.reshape(-1, count), mixtures, factors, strict=True):
        kept = [(y, share) for y, share in mixture.items() if y != ignore_index]
        losses.append(factor * sum(share * _position(row, y, *settings) for y, share in kept) + 0 * row[0])
        divisor = divisor + factor * sum(share * w[y] for y, share in kept)
    losses = torch.stack(losses).view(shape)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    divisor = divisor if denominator is None else denominator
    return losses.sum() / divisor if divisor else losses.sum() * 0


def _kl(p, q):
    return (p * (p / q).log()).sum(-1)


DIVERGENCES = {
    "forward_kl": lambda s, t, beta: _kl(t, s),
    "reverse_kl": lambda s, t, beta: _kl(s, t),
    "jsd": lambda s, t, beta: beta * _kl(t, beta * t + (1 - beta) * s) + (1 - beta) * _kl(s, beta * t + (1 - beta) * s),
}


def _on_saved_outcomes(s, classes, log_probs):
    """One row's two distributions, over the saved classes and then the others together."""
    saved = classes[log_probs > -torch.inf].tolist()
    t = log_probs[log_probs > -torch.inf].double().exp()
    others = [c for c in range(len(s)) if c not in saved]
    if not others:
        return s[saved], t
    return torch.cat([s[saved], s[others].sum()[None]]), torch.cat([t, 1 - t.sum()[None]])


def _divergence(student, teacher, kind, temperature, beta):
    """The teacher is logits, a list of an ensemble's, or a pair of classes and their log-probabilities."""
    if isinstance(teacher, tuple):
        s = (student / temperature).softmax(-1)
        rows = zip(*(part.reshape(-1, part.shape[-1]) for part in (s, *teacher)), strict=True)
        return torch.stack([DIVERGENCES[kind](*_on_saved_outcomes(*row), beta) for row in rows]).view(s.shape[:-1])
    members = teacher if isinstance(teacher, list) else [teacher]
    shared = min(scores.shape[-1] for scores in (student, *members))
    t = sum((member.detach().double()[..., :shared] / temperature).softmax(-1) for member in members) / len(members)
    return DIVERGENCES[kind]((student[..., :shared] / temperature).softmax(-1), t, beta)


def expected_scores(logits, classes, *, ignore_index=-100, temperature=1.0, softcap=None):
    """The log-probabilities, the entropy and the logsumexp. The classes are last, and `classes` has an axis of K."""
    scores = capped(logits.double(), softcap) / temperature
    log_probs = scores.log_softmax(-1)
    kept = torch.ones_like(classes, dtype=torch.bool) if ignore_index is None else classes != ignore_index
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return log_probs.gather(-1, classes * kept) * kept, entropy * kept.any(-1), scores.logsumexp(-1) * kept.any(-1)


def expected_pair_loss(first, second, target, *, kind, alpha, distillation_temperature=1.0, jsd_beta=0.5, **options):
    """`kind` is "rdrop" or one of DIVERGENCES. The classes are last, and the target holds indices."""
    reduction, denominator = options.pop("reduction", "mean"), options.pop("denominator", None)
    kept = target != (-(2**31) if options.get("ignore_index", -100) is None else options.get("ignore_index", -100))
    weight = kept.double()
    if options.get("weight") is not None:
        weight = weight * options["weight"].double()[target * kept]
    if options.get("position_weight") is not None:
        weight = weight * options["position_weight"].double()
    own, softcap = expected_loss(first, target, reduction="none", **options), options.get("softcap")
    if kind == "rdrop":
        p, q = ((capped(x.double(), softcap) / options.get("temperature", 1)).softmax(-1) for x in (first, second))
        own = own + expected_loss(second, target, reduction="none", **options)
        losses = own + alpha * weight * ((p - q) * (p / q).log()).sum(-1) / 2
    else:
        divergence = _divergence(capped(first.double(), softcap), second, kind, distillation_temperature, jsd_beta)
        losses = (1 - alpha) * own + alpha * weight * distillation_temperature**2 * divergence
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    divisor = weight.sum() if denominator is None else denominator
    return losses.sum() / divisor if divisor else losses.sum() * 0


def random_problem(seed, shape, classes):
    """A target of `shape`, and a random choice of every option that both the fused and the unfused loss take."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    convention = chance.choice(["nonpad", "weighted", "fairseq", "torch"])
    options = {
        "weight": chance.choice([None, torch.rand(classes) * 3 + 0.1]),
        "position_weight": chance.choice([None, torch.rand(shape) + 0.1, torch.rand(shape[-1:]).double() + 0.1]),
        "ignore_index": chance.choice([None, -100, -1, 1, classes - 1, classes + 5]),
        "reduction": chance.choice(["none", "sum", "mean"]),
        "label_smoothing": chance.choice([0.0, 0.1, 0.3, 1.0]),
        "convention": convention,
        "smoothing_prior": chance.choice([None, torch.rand(classes) + 0.01]) if convention == "nonpad" else None,
        "temperature": chance.choice([1.0, 1.0, 0.7, 2.5]),
        "focal_gamma": chance.choice([0.0, 0.0, 1.0, 2.0]),
        "z_loss": chance.choice([0.0, 0.0, 0.01]),
    }
    if options["reduction"] == "mean":
        options["denominator"] = chance.choice([None, None, 7, torch.tensor(2.5)])
    options["softcap"] = chance.choice([None, None, 1.5, 30.0])
    target = torch.randint(classes, shape)
    if options["ignore_index"] is not None:
        target[torch.rand(shape) < 0.2] = options["ignore_index"]
    return target, options
