"""The teacher, R-Drop, CTC and guided alignment in every combination, on a model with a `forward` of its own."""

import dataclasses
import functools
import itertools
import math
import pickle
import shutil
from argparse import Namespace
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.models import DistributedFairseqModel
from fairseq.trainer import Trainer

from tests.support.building import JOINT, OWN_MODELS, assert_same_step, build, logged, numbers, step
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, assert_same_parameters
from tests.support.comparing import logged as logged_by
from tests.support.ranks import call_in_fork, call_on_ranks, train_on_two_ranks
from tests.support.teachers import WIDER, save_teacher, teach
from tests.support.training import COMMON, CRITERION, train, train_arguments
from xentw.criterions import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion, RDropConfig, flag

PAD, SMOOTHING, ALPHA, TEMPERATURE, RDROP, CTC, LAMBDA = 1, 0.1, 0.4, 2.0, 3.0, 0.3, 0.7
TERMS = ("teacher", "rdrop", "ctc", "alignment")
COMBINATIONS = [terms for size in range(1, 5) for terms in itertools.combinations(TERMS, size)]


def build_joint(data, path, teacher, *flags, seed=0, **options):
    """A model that serves every term, and a batch with weights that `seed` draws. `teacher` is saved at `path`."""
    built = build(data, "--dropout", "0.3", *flags, model=JOINT, **options)
    built.task.load_dataset("train")
    built.path, built.teacher = path, teacher
    built.sample["position_weight"] = torch.rand(built.sample["target"].shape, generator=torch.manual_seed(seed))
    return built


@pytest.fixture(scope="module")
def built(linked, tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "teacher.pt"
    return build_joint(linked, path, save_teacher(path, linked, WIDER))


def flags_of(terms, teacher):
    flags = {
        "teacher": {"teacher": str(teacher), "distillation_alpha": ALPHA, "distillation_temperature": TEMPERATURE},
        "rdrop": {"rdrop_alpha": RDROP},
        "ctc": {"ctc_weight": CTC},
        "alignment": {"alignment_lambda": LAMBDA},
    }
    chosen = {name: value for term in terms for name, value in flags[term].items()}
    return chosen | {"label_smoothing": SMOOTHING, "class_weight_scheme": "inverse_sqrt"}


def command_line(terms, teacher):
    flags = flags_of(terms, teacher)
    return [word for name, value in flags.items() for word in ("--" + name.replace("_", "-"), str(value))]


def criterion_with(built, terms, name=CRITERION, **flags):
    cfg = CRITERION_DATACLASS_REGISTRY[name](sentence_avg=False, **flags_of(terms, built.path) | flags)
    return CRITERION_REGISTRY[name](cfg, built.task)


def in_float64(built, terms, class_weight, alpha=ALPHA):
    """A criterion that is written from the manual's formula. It logs each term, and one loss a position."""

    def criterion(model, sample):
        target, weight = sample["target"], sample["position_weight"].double() * (sample["target"] != PAD)
        both_weights = weight * class_weight.double()[target]
        copies = 2 if "rdrop" in terms and model.training else 1
        output = model(**{key: value.repeat_interleave(copies, 0) for key, value in sample["net_input"].items()})
        log, passes = dict.fromkeys(["xent_loss", "distillation_loss", "ctc_loss", "alignment_loss"], 0), []
        for copy in range(2 if "rdrop" in terms else 1):
            rows = slice(copy % copies, None, copies)
            logits = output[0][rows].double()
            passes.append(logits.log_softmax(-1))
            nll = -passes[-1].gather(-1, target[..., None])[..., 0]
            spread = -(passes[-1].sum(-1) - passes[-1][..., PAD]) / (logits.shape[-1] - 1)
            log["xent_loss"] += both_weights * ((1 - SMOOTHING) * nll + SMOOTHING * spread)
            if "teacher" in terms:
                theirs = (built.teacher(**sample["net_input"])[0].detach().double() / TEMPERATURE).log_softmax(-1)
                divergence = (theirs.exp() * (theirs - (logits / TEMPERATURE).log_softmax(-1))).sum(-1)
                log["distillation_loss"] += both_weights * TEMPERATURE**2 * divergence
            if "ctc" in terms:
                log_probs, frames = model.get_ctc_output(output, sample)
                lengths = (target != PAD).sum(1)
                sentences = F.ctc_loss(log_probs[:, rows].double(), target, frames[rows], lengths, reduction="none")
                log["ctc_loss"] += CTC * weight * (sentences / lengths)[:, None]
            if "alignment" in terms:
                attention, linked = output[1]["attn"][0][rows].double(), torch.zeros_like(weight)
                for (source, position), share in zip(
                    sample["alignments"].tolist(), sample["align_weights"], strict=True
                ):
                    row, column = divmod(position, target.shape[1])
                    linked[row, column] -= share * attention[row, column, source].log()
                log["alignment_loss"] += weight * linked
        share = alpha if "teacher" in terms else 0
        losses = (1 - share) * log["xent_loss"] + share * log["distillation_loss"] + log["ctc_loss"]
        if copies == 2:
            first, second = passes
            log["rdrop_kl_loss"] = both_weights * ((first.exp() - second.exp()) * (first - second)).sum(-1) / 2
            losses = losses + RDROP * log["rdrop_kl_loss"]
        log["loss"] = losses
        log["nll_loss"] = sum(F.nll_loss(each.mT, target, ignore_index=PAD, reduction="none") for each in passes)
        log["nll_loss"] = log["nll_loss"] / len(passes)
        losses = losses + LAMBDA * log["alignment_loss"]
        sums = {name: values.detach().sum().float() for name, values in log.items() if torch.is_tensor(values)}
        return losses.sum().float(), None, sums | {"each": losses.detach().float()}

    return criterion


def assert_matches_float64(built, terms, criterion, **options):
    oracle = in_float64(built, terms, criterion.xentw.weighting.class_weight, **options)
    found, expected = (step(each, built.model, built.sample) for each in (criterion, oracle))
    assert_same_step(found, expected)
    sums = dict(expected.logging_output)
    each = sums.pop("each")
    sums = numbers(sums)
    if not {"teacher", "rdrop"} & set(terms):
        del sums["xent_loss"]
    assert {name: float(found.logging_output[name]) for name in sums} == pytest.approx(sums, rel=1e-5)
    count = built.sample["ntokens"]
    assert found.logging_output["sample_size"] == count
    printed = logged(criterion, [found.logging_output])
    del printed["ppl"]
    assert printed == pytest.approx({name: total / count / math.log(2) for name, total in sums.items()}, abs=0.001)
    torch.manual_seed(1)
    torch.testing.assert_close(criterion(built.model, built.sample, reduce=False).loss, each.view(-1, 1))


@pytest.mark.parametrize("fuse", ["on", "off"])
@pytest.mark.parametrize("terms", COMBINATIONS, ids="+".join)
def test_each_combination_matches_float64(built, terms, fuse):
    assert_matches_float64(built, terms, criterion_with(built, terms, fuse_projection=fuse))


def flat_gradient(model):
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients])


def check_combinations_on_a_rank(data, path, teacher, rank):
    """Each rank has its own weights, so its own gradient. Returns the losses that were checked."""
    built = build_joint(data, path, pickle.loads(teacher), seed=rank)
    cfg, losses = built.cfg.distributed_training, []
    cfg.find_unused_parameters = True  # Only CTC uses its head.
    models = {backend: deepcopy(built.model) for backend in ("pytorch_ddp", "legacy_ddp")}
    for backend, model in models.items():
        cfg.ddp_backend = backend
        models[backend] = DistributedFairseqModel(cfg, model, torch.distributed.group.WORLD, torch.device("cpu"))
    for terms in COMBINATIONS:
        criterions = [criterion_with(built, terms, fuse_projection=fuse) for fuse in ("on", "off")]
        oracle = in_float64(built, terms, criterions[0].xentw.weighting.class_weight)
        expected = step(oracle, built.model, built.sample)
        mean = flat_gradient(built.model) / 2
        torch.distributed.all_reduce(mean)
        for criterion, (backend, model) in itertools.product(criterions, models.items()):
            found = step(criterion, model, built.sample)
            if backend == "legacy_ddp":
                model.all_reduce_grads()
            found = found._replace(gradients={"all": flat_gradient(model)})
            assert_same_step(found, expected._replace(gradients={"all": mean}))
            losses.append(float(found.loss))
    return losses


@pytest.mark.slow
def test_each_combination_has_the_mean_of_two_ranks_float64_gradients(built, linked):
    check = functools.partial(check_combinations_on_a_rank, linked, built.path, pickle.dumps(built.teacher))
    first, second = call_on_ranks(check)
    assert len(first) == 4 * len(COMBINATIONS)
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))


def check_resumes(data, path, teacher, folder):
    """A trainer that loads the first update matches float64, and makes the second as the one that saved it does."""
    built = build_joint(data, path, pickle.loads(teacher), *COMMON, stock=["--criterion", CRITERION])

    def trainer_with(flags):
        cfg = deepcopy(built.cfg)
        for name, value in flags.items():
            cfg.criterion[name] = value
        return Trainer(cfg, built.task, deepcopy(built.model), built.task.build_criterion(cfg.criterion))

    for terms, fuse in itertools.product(itertools.combinations(TERMS, 2), ["on", "off"]):
        unbroken, resumed = (trainer_with(flags_of(terms, path) | {"fuse_projection": fuse}) for _ in range(2))
        checkpoint = str(folder / f"{'+'.join(terms)}-{fuse}.pt")
        unbroken.train_step([built.sample])
        unbroken.consolidate_optimizer()
        unbroken.save_checkpoint(checkpoint, {"train_iterator": {"epoch": 1, "version": 2, "iterations_in_epoch": 1}})
        unbroken.train_step([built.sample])

        resumed.load_checkpoint(checkpoint)
        assert resumed.get_num_updates() == 1
        loaded = SimpleNamespace(**vars(built) | {"model": resumed.get_model()})
        assert_matches_float64(loaded, terms, resumed.get_criterion())
        resumed.train_step([built.sample])
        found, expected = (dict(trainer.get_model().named_parameters()) for trainer in (resumed, unbroken))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_each_pair_matches_float64_across_a_resume(built, linked, tmp_path):
    call_in_fork(check_resumes, linked, built.path, pickle.dumps(built.teacher), tmp_path)
    assert len(list(tmp_path.glob("*.pt"))) == 12


@pytest.mark.parametrize("alpha", [0.0, ALPHA, 1.0])
def test_a_teacher_and_r_drop_share_the_logits_and_the_teacher_runs_once(built, log, alpha):
    criterion, runs = criterion_with(built, TERMS, distillation_alpha=alpha), []
    assert_matches_float64(built, TERMS, criterion, alpha=alpha)
    assert "loss from logits (not fused: the teacher and R-Drop share them)" in log.text
    scores = criterion.xentw_teacher.scores
    criterion.xentw_teacher.scores = lambda sample, *more, **named: (
        runs.append(sample) or scores(sample, *more, **named)
    )
    criterion(built.model, built.sample)
    assert [len(sample["target"]) for sample in runs] == [len(built.sample["target"])]


def test_a_saved_teacher_combines_too(built, linked, tmp_path):
    folder = teach(linked, built.path, tmp_path / "saved", "--distillation-temperature", TEMPERATURE)
    saved, live = criterion_with(built, TERMS, teacher=str(folder)), criterion_with(built, TERMS)
    found, expected = (step(criterion, built.model, built.sample) for criterion in (saved, live))
    # The folder holds 16 bits.
    assert numbers(found.logging_output) == pytest.approx(numbers(expected.logging_output), rel=2e-3)


def test_validation_counts_every_term_of_its_one_pass_twice(built, request):
    request.addfinalizer(built.model.train)
    built.model.eval()
    assert_matches_float64(built, TERMS, criterion_with(built, TERMS).eval())


@pytest.mark.parametrize("name", ["distillation", "rdrop", "ctc", "alignment"])
def test_a_criterion_that_is_named_for_one_term_takes_the_others(built, name):
    assert_matches_float64(built, TERMS, criterion_with(built, TERMS, f"{CRITERION}_with_{name}"))


@pytest.mark.parametrize(
    ("terms", "flags", "message"),
    [
        (["rdrop"], {"gradient_samples": 4}, "--gradient-samples .* --rdrop-alpha"),
        (["teacher"], {"gradient_samples": 4}, "--gradient-samples .* --teacher"),
        ([], {"distillation_alpha": 0.9}, "--distillation-alpha does nothing without --teacher"),
        ([], {"ctc_weight": math.nan}, "--ctc-weight must be"),
    ],
)
def test_flags_that_cannot_work_together_are_both_named(built, terms, flags, message):
    with pytest.raises(ValueError, match=message):
        criterion_with(built, terms, **flags)


@pytest.mark.parametrize("training", [True, False])
def test_each_model_of_a_task_must_have_the_dictionary_of_the_class_weights(built, training):
    criterion, other = criterion_with(built, []).train(training), deepcopy(built.model)
    other.decoder.dictionary.symbols.reverse()
    criterion(built.model, built.sample)
    with pytest.raises(RuntimeError, match="this decoder has another"):
        criterion(other, built.sample)


@dataclasses.dataclass
class OwnConfig(LabelSmoothedXentWConfig):
    ctc_weight: float = flag(2.0, "weight of its own term")
    teacher: str = flag("no file", "a name of its own")


@dataclasses.dataclass
class OwnConfigWithRDrop(RDropConfig, OwnConfig):
    pass


class WithItsOwnTerm(LabelSmoothedXentWCriterion):
    terms = ("ctc_loss",)

    def evaluate(self, batch):
        outcome, terms = super().evaluate(batch)
        self.teacher = self.cfg.teacher
        term = self.cfg.ctc_weight * (batch.target != PAD).sum()
        return outcome._replace(loss=outcome.loss + term), terms | {"ctc_loss": term}


@pytest.mark.parametrize("terms", [[], ["rdrop"]], ids=["none of ours", "R-Drop"])
def test_a_criterion_of_ones_own_keeps_its_fields_and_may_offer_our_terms(built, terms):
    config = OwnConfigWithRDrop if terms else OwnConfig
    registered = type("Registered", (WithItsOwnTerm,), {"__dataclass": config})  # as `register_criterion` leaves it
    own = registered(config(sentence_avg=False, **flags_of(terms, None)), built.task)
    found, plain = (step(each, built.model, built.sample) for each in (own, criterion_with(built, terms)))
    for_each_token = 2.0 * (2 if terms else 1)
    assert_same_step(found, plain._replace(loss=plain.loss + for_each_token * built.sample["ntokens"]))
    assert logged(own, [found.logging_output])["ctc_loss"] == pytest.approx(for_each_token / math.log(2), abs=0.001)


@pytest.mark.host
def test_a_models_and_a_tasks_own_flags_do_not_turn_our_terms_on(data, log):
    own = ["--user-dir", OWN_MODELS, "--arch", "with_its_own_ctc_weight", "--task", "with_its_own_teacher"]
    own += ["--teacher", "no file", "--label-smoothing", "0.1", "--smoothing-convention", "fairseq"]
    built = build(data, *own, stock=["--criterion", CRITERION])
    assert built.cfg.model.ctc_weight == 0.3
    assert "--teacher is a flag of the model or the task" in log.text
    stock = build(data).stock
    assert_same_step(*(step(criterion, built.model, built.sample) for criterion in (built.stock, stock)))
    assert build(data, *own, stock=["--criterion", f"{CRITERION}_with_ctc"]).cfg.criterion.ctc_weight == 0.3


def test_a_subclass_without_a_dataclass_keeps_a_flag_of_its_own(built):
    registered = type("Registered", (LabelSmoothedXentWCriterion,), {"__dataclass": None})
    own = registered.build_criterion(Namespace(label_smoothing=0.1, sentence_avg=False, ctc_weight=9.0), built.task)
    sample = {key: value for key, value in built.sample.items() if key != "position_weight"}
    assert_same_step(*(step(criterion, built.model, sample) for criterion in (own, built.stock)))


@pytest.fixture(scope="module")
def recipe(built, linked, tmp_path_factory):
    """All four terms, and their run on one rank. Each rank draws its own dropout, so there is hardly any."""
    flags = command_line(TERMS, built.path)
    flags += "--dropout 1e-12 --optimizer sgd --lr 0.02 --report-accuracy --batch-size 24 --max-epoch 2".split()
    folder = tmp_path_factory.mktemp("one")
    result = train(linked, folder, *flags, "--update-freq", 2, model=JOINT)
    return SimpleNamespace(flags=flags, folder=folder, result=result)


@pytest.mark.host
@pytest.mark.parametrize(
    "ranks",
    [
        "pytorch_ddp --find-unused-parameters --fuse-projection on",
        pytest.param("legacy_ddp --fuse-projection off", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_equal_one_with_twice_the_update_freq(recipe, linked, tmp_path, ranks):
    """An epoch of three batches ends with a dummy on rank 1."""
    two = train_on_two_ranks(linked, tmp_path, *recipe.flags, "--ddp-backend", *ranks.split(), model=JOINT)
    for name in ("distillation_loss", "ctc_loss", "alignment_loss"):
        assert len(two.series(name)) == 4
        assert min(two.series(name)) > 0
    for tag in ("train_inner", "valid"):
        assert_same_logs(logged_by(two, tag), logged_by(recipe.result, tag))
    assert_same_parameters(tmp_path, recipe.folder, atol=1e-5)


def test_a_resumed_run_equals_the_unbroken_one(recipe, linked, tmp_path):
    shutil.copy(recipe.folder / "checkpoint1.pt", tmp_path / "checkpoint_last.pt")
    resumed = train(linked, tmp_path, *recipe.flags, "--update-freq", 2, model=JOINT)
    assert_same_logs(logged_by(resumed), logged_by(recipe.result)[2:])
    assert_same_parameters(tmp_path, recipe.folder)


@pytest.mark.xla
@pytest.mark.parametrize("fuse", ["auto", "on"])
def test_xla_logs_what_the_cpu_logs(recipe, linked, tmp_path, fuse):
    flags = [*recipe.flags, "--max-update", 1, "--update-freq", 2, "--fuse-projection", fuse, "--disable-validation"]
    on_cpu = train_arguments(linked, tmp_path, *flags, "--no-save", model=JOINT)
    actual = run("fairseq-train", *["--tpu" if argument == "--cpu" else argument for argument in on_cpu])
    assert "on the lean backend" in actual.output
    assert_same_logs(logged_by(actual), logged_by(recipe.result)[:1])
