import json
import random
from html.parser import HTMLParser

import pytest
import yaml

from tests.support.commands import run
from tests.support.sweeps import TINY_SWEEP, launch_folder
from xentw.cli.main import main
from xentw.sweeps import page as report_page
from xentw.sweeps import summary
from xentw.sweeps.ranking import rank
from xentw.sweeps.runs import CONFIG, MAX_CONFIG_BYTES, read_runs

START = "[2026-01-01 10:00:00,000][fairseq_cli.train][INFO] - task: TranslationTask\n"
DONE = "[2026-01-01 10:00:09,000][fairseq_cli.train][INFO] - done training in 9.0 seconds\n"


def crash(cause):
    return f"[2026-01-01 10:00:09,000][xentw.repairs][ERROR] - Crashed! {cause}\n"


def validation(updates, subset="valid", **stats):
    record = {f"{subset}_{key}": str(value) for key, value in (stats | {"num_updates": updates}).items()}
    return f"[2026-01-01 10:00:05,000][{subset}][INFO] - {json.dumps(record)}\n"


def curve(*scores):
    return "".join(validation(10 * (1 + i), loss=20 - score, nll_loss=score) for i, score in enumerate(scores))


def write_job(folder, log, **groups):
    (folder / CONFIG).parent.mkdir(parents=True)
    (folder / CONFIG).write_text(yaml.safe_dump({"common": {"seed": 1}} | groups))
    (folder / "hydra_train.log").write_text(log, encoding="utf-8")


@pytest.fixture
def report(tmp_path, capsys):
    def call(*arguments, status=0):
        assert main(["report", str(tmp_path), *map(str, arguments)]) == status
        return capsys.readouterr()[status]

    return call


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text.append(data)


def test_finished_runs_are_ranked_by_their_best_nll_and_the_rest_are_marked(tmp_path, report):
    logs = [
        START + curve(5, 4, 3.5) + DONE,
        START + curve(5, 3, 6) + DONE,
        START + curve(1),
        START + curve(2) + crash("out of memory"),
        START + curve(float("nan")) + DONE,
        START + curve(float("nan"), 3.5) + DONE,
    ]
    for number, log in enumerate(logs):
        write_job(tmp_path / str(number), log, criterion={"label_smoothing": number / 10, "z_loss": 0})
    assert report().splitlines()[:-1] == [
        "rank  run  status      nll_loss  at update  label_smoothing",
        "1     1    finished    3.000     20         0.1",
        "2     0    finished    3.500     30         0.0",
        "2     5    finished    3.500     20         0.5",
        "-     4    no score    -         -          0.4",
        "-     2    unfinished  1.000     10         0.2",
        "-     3    failed      2.000     10         0.3",
        "",
        "Run 3 (failed): out of memory",
        "Best run: 1, with validation nll_loss 3 (lower is better).",
    ]
    assert Page(tmp_path / "report.html").attributes.count(("class", "curve")) == 5
    assert "differ in criterion.label_smoothing, so their loss may not compare" in report("--metric", "loss")


def test_the_runs_own_objective_direction_and_subset_are_used(tmp_path, report):
    groups = {
        "checkpoint": {"best_checkpoint_metric": "score", "maximize_best_checkpoint_metric": True},
        "dataset": {"valid_subset": "dev,valid"},
    }
    for name, score in (("low", 10), ("high", 30)):
        log = validation(5, "dev", score=score, nll_loss=score, accuracy_rare=score) + validation(5, score=100 - score)
        write_job(tmp_path / name, log + DONE, **groups)
    assert "Best run: high, with validation score 30 (higher" in report()
    assert "Best run: low," in report("--no-maximize")
    assert "Best run: low," in report("--metric", "nll_loss")
    assert "Best run: high," in report("--metric", "accuracy_rare")
    assert "no run logs 'blue' in validation; they log accuracy_rare," in report("--metric", "blue", status=1)


@pytest.mark.parametrize(
    ("metric", "winner"),
    [(key, "high") for key in ("macro_f1", "balanced_accuracy", "accuracy", "bleu", "best_bleu", "mcc", "recall")]
    + [(key, "low") for key in ("nll_rare", "ppl", "median_ppl", "wer", "alignment_loss")],
)
def test_a_metric_that_is_not_the_objective_has_its_usual_direction(tmp_path, metric, winner):
    for name, score in (("low", 10), ("high", 30)):
        write_job(tmp_path / name, validation(5, **{metric: score}) + DONE)
    assert f"Best run: {winner}," in summary.verdict(rank(read_runs(tmp_path), metric))


def write_seeds(folder, **scores_by_lr):
    for lr, scores in scores_by_lr.items():
        for seed, score in enumerate(scores):
            log = curve(score) + DONE if score else crash("diverged")
            write_job(folder / f"{lr}{seed}", log, common={"seed": seed}, optimization={"lr": lr})


def test_seeds_share_the_rank_of_their_mean(tmp_path, report):
    write_seeds(tmp_path, lucky=[1, 5, 6], steady=[3.1, 3, 2.9], fragile=[9, None, None])
    assert report().splitlines()[:-1] == [
        "rank  run       status    mean ± sd                nll_loss  at update  seed  lr",
        "1     steady0   finished  3.000 ± 0.100 (3 seeds)  3.100     10         0     steady",
        "1     steady1   finished  3.000 ± 0.100 (3 seeds)  3.000     10         1     steady",
        "1     steady2   finished  3.000 ± 0.100 (3 seeds)  2.900     10         2     steady",
        "2     lucky0    finished  4.000 ± 2.646 (3 seeds)  1.000     10         0     lucky",
        "2     lucky1    finished  4.000 ± 2.646 (3 seeds)  5.000     10         1     lucky",
        "2     lucky2    finished  4.000 ± 2.646 (3 seeds)  6.000     10         2     lucky",
        "3     fragile0  finished  9.000                    9.000     10         0     fragile",
        "-     fragile1  failed    -                        -         -          1     fragile",
        "-     fragile2  failed    -                        -         -          2     fragile",
        "",
        "Run fragile1 (failed): diverged",
        "Run fragile2 (failed): diverged",
        "Some settings finished with fewer seeds than others; a mean leaves out runs without a rank.",
        "The first two settings are closer than the spread between seeds.",
        "Best runs: steady0, steady1, steady2, with mean validation nll_loss 3.000 ± 0.100 (3 seeds; lower is better).",
    ]
    keys = [value for name, value in Page(tmp_path / "report.html").attributes if str(value).startswith("color:")]
    assert [keys.count(key) for key in dict.fromkeys(keys)] == [3, 3, 1, 1, 1]
    assert "Best run: fragile0," in report("--maximize")


def test_a_repeat_of_a_seed_is_no_further_sample(tmp_path, report):
    write_seeds(tmp_path / "monday", a=[3, 4], b=[8, 9])
    write_seeds(tmp_path / "tuesday", a=[5, 6])
    printed = report()
    assert "Best runs: monday/a0, monday/a1, with mean validation nll_loss 3.500 ± 0.707 (2 seeds;" in printed
    assert "5.500 ± 0.707 (2 seeds)" in printed
    assert "closer" not in printed
    assert "fewer seeds" not in printed


@pytest.mark.parametrize(
    ("hydra", "log"),
    [
        (None, "hydra_train.log"),
        ({"job": {"name": "my[1]"}}, "my[1].log"),
        (
            {"job_logging": {"handlers": {"file": {"filename": "${hydra.runtime.output_dir}/at-${now:%H}.log"}}}},
            "at-9.log",
        ),
    ],
)
def test_only_the_jobs_own_log_counts(tmp_path, report, hydra, log):
    write_job(tmp_path, curve(3) + DONE)
    (tmp_path / "hydra_train.log").rename(tmp_path / log)
    (tmp_path / "old.log").write_text(curve(1) + DONE)
    if hydra:
        (tmp_path / ".hydra/hydra.yaml").write_text(yaml.safe_dump({"hydra": hydra}))
    assert "nll_loss 3 (lower" in report()


def test_linked_folders_count_once_and_loops_end(tmp_path):
    for name in ("chosen/real", "elsewhere/0", "unrelated/0"):
        write_job(tmp_path / name, curve(3) + DONE)
    links = {"a": "real", "linked": "../elsewhere", "twice": "../elsewhere/0", "loop": ".", "up": "..", "gone": "x"}
    for name, target in links.items():
        (tmp_path / "chosen" / name).symlink_to(target)
    assert [run.name for run in read_runs(tmp_path / "chosen")] == ["real", "linked/0"]


def test_a_start_from_nothing_forgets_the_scores_before_it(tmp_path):
    anew = "[t][fairseq.trainer][INFO] - No existing checkpoint found checkpoints/checkpoint_last.pt\n"
    write_job(tmp_path, START + curve(1) + DONE + START + anew + validation(20, nll_loss=4) + DONE)
    assert list(read_runs(tmp_path)[0].validations) == [20]


def test_the_default_metric_and_direction_of_a_job_that_names_neither(tmp_path, report):
    groups = {"checkpoint": {"best_checkpoint_metric": "auto"}, "criterion": {"_name": "sentence_prediction_xent_w"}}
    for name, score in (("low", 10), ("high", 30)):
        write_job(tmp_path / name, validation(5, macro_f1=score, nll_loss=score) + DONE, **groups)
    assert "Best run: high, with validation macro_f1 30 (higher" in report()


def test_an_accuracy_is_maximised_although_the_jobs_minimised_it(tmp_path, report):
    checkpoint = {"best_checkpoint_metric": "accuracy", "maximize_best_checkpoint_metric": False}
    for name, score in (("low", 10), ("high", 30)):
        write_job(tmp_path / name, validation(5, accuracy=score) + DONE, checkpoint=checkpoint)
    assert "Best run: high," in report()


@pytest.mark.parametrize(("group", "key"), [("task", "data_weights"), ("criterion", "corpus_weights")])
def test_other_weights_make_another_loss(tmp_path, report, group, key):
    for name in "ab":
        write_job(tmp_path / name, curve(3) + DONE, **{group: {key: name}})
    assert f"differ in {group}.{key}, so their loss may not compare" in report("--metric", "loss")
    assert "may not compare" not in report()


def test_an_error_spells_out_a_logs_control_codes(tmp_path, report):
    write_job(tmp_path, validation(5, **{"\x1b[2Jkey": 1}) + DONE)
    assert "they log \\x1b[2Jkey, num_updates\n" in report("--metric", "absent", status=1)


def test_the_last_attempt_decides(tmp_path):
    write_job(tmp_path / "0", START + curve(5, 1) + crash("x") + START + validation(20, nll_loss=4) + DONE)
    write_job(tmp_path / "1", START + curve(5) + DONE + START + validation(20, nll_loss=4)[:-20])
    resumed, extended = read_runs(tmp_path)
    assert (resumed.status, resumed.cause, extended.status) == ("finished", "", "unfinished")
    assert [record["nll_loss"] for record in resumed.validations.values()] == [5, 4]
    assert list(extended.validations) == [10]


@pytest.mark.slow
@pytest.mark.host
def test_fairseqs_log_formats_give_the_same_curves(data, tmp_path):
    run("fairseq-hydra-train", *TINY_SWEEP, "common.log_format=json,simple", cwd=launch_folder(tmp_path, data))
    from_json, from_simple = (
        [
            [(updates, record["loss"], record["nll_loss"]) for updates, record in records.items()]
            for records in (job.intervals, job.epochs, job.validations)
        ]
        for job in read_runs(tmp_path / "sweep")
    )
    assert [len(points) for points in from_json] == [6, 3, 3]
    assert from_simple == from_json


def test_text_from_runs_stays_text(tmp_path, report):
    markup = "\"'><img src=x onerror=alert(1)>"
    log = validation(1, **{markup: 2}) + DONE
    write_job(tmp_path / markup, log, task={markup: markup}, checkpoint={"best_checkpoint_metric": markup})
    write_job(tmp_path / "other", crash(f"{markup}\x1b[2J"), task={"data": "\x1b[2J日本語\ud800"})
    printed = report()
    assert "\x1b" not in printed
    assert "\\x1b[2J日本語" in printed
    page = Page(tmp_path / "report.html")
    assert page.text.count(markup) >= 4
    assert ("class", "curve") in page.attributes
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & {name for name, _ in page.attributes}
    assert all(value.startswith("#") for name, value in page.attributes if name == "xlink:href")


def test_only_an_earlier_report_is_replaced(tmp_path, report):
    write_job(tmp_path / "0", curve(3) + DONE)
    assert report() == report()
    (tmp_path / "notes.html").write_text("mine")
    assert "is not an xentw report" in report("-o", tmp_path / "notes.html", status=1)
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_a_folder_without_jobs_is_an_error(report):
    assert "holds no Hydra job" in report(status=1)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "holds no keys"),
        ("a: [", "line 1"),
        ("a: &x [1]\nb: [*x, *x]", "alias"),
        ("a: " + "{a: " * 5000, "recursion"),
        ("#" * (MAX_CONFIG_BYTES + 1), "larger than"),
    ],
    ids=["empty", "cut", "alias", "deep", "large"],
)
def test_a_damaged_job_is_marked_and_hides_no_other(tmp_path, report, config, cause):
    for name in "01":
        write_job(tmp_path / name, curve(3) + DONE)
    (tmp_path / "0" / CONFIG).write_text(config)
    printed = report()
    assert cause in printed.partition("Run 0 (unreadable)")[2]
    assert "Best run: 1," in printed


def test_mutated_files_never_crash_the_report(tmp_path):
    generator = random.Random(0)
    simple = "[t][train_inner][INFO] - epoch 001:  2 / 8 loss=5.1, nll_loss=5, num_updates=2\n"
    write_job(tmp_path / "0", START + curve(4) + DONE, optimization={"lr": [0.1]})
    write_job(
        tmp_path / "1", START + simple + curve(5, 4) + validation(30, nll_rare=7) + DONE, optimization={"lr": [0.2]}
    )
    originals = {path: path.read_bytes() for path in (tmp_path / "1" / CONFIG, tmp_path / "1/hydra_train.log")}
    pieces = [b"", b"nan", b"-inf", b"e308", b"e-320", b"9" * 400, b"[]", b"{}", b"null", b"\xff", b"\0", b"\n", b"\r"]
    pieces += [
        b'"',
        b": ",
        b"- ",
        b"? ",
        b"!!python/object:os.system ",
        b"&a ",
        b"*a",
        b"\\ud800",
        b'"\\UFFFFFFFF"',
        b"<",
    ]
    for attempt in range(300):
        for path, original in originals.items():
            content = bytearray(original)
            for _ in range(generator.randint(0, 4)):
                start = generator.randrange(len(content) + 1)
                content[start : start + generator.choice([0, 0, 1, 8])] = generator.choice(pieces)
            path.write_bytes(content)
        ranking = rank(read_runs(tmp_path))
        assert "Best run: " in summary.verdict(ranking)
        assert len(summary.table(ranking)[1:]) == 2
        if attempt % 30 == 0:  # Drawing takes far longer.
            report_page.write(tmp_path / "report.html", "title", ranking)


def test_ties_name_the_last_update_and_every_run(tmp_path, report):
    for job, scheme in enumerate(["inverse", "exponential"]):
        write_job(tmp_path / str(job), START + curve(5, 4, 4) + DONE, criterion={"class_weight_scheme": scheme})
    printed = report("--metric", "nll_loss")
    assert [line.split()[-2] for line in printed.splitlines() if "finished" in line] == ["30", "30"]
    assert "Best run: 0, tied with 1, " in printed
