"""The manual is true: its examples run, its tables match the code, and its links lead somewhere."""

import inspect
import re
import runpy
import shlex
import shutil
import subprocess

import pytest

import xentw
import xentw.plugin
from tests.support.classification import CLASSIFIER, write_classification
from tests.support.commands import run
from tests.support.manual import PAGES, ROOT, blocks, read
from tests.support.sweeps import SMALL_MODEL, launch_folder
from tests.support.training import COMMON, TRANSFORMER, train
from xentw.demo import pipeline
from xentw.repairs.patching import REPAIRS


# The examples of transformers.md download models: tests/transformers runs them on tiny ones.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "transformers.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page, "python"):
        exec(block, namespace)
    assert "torch" in namespace


def shell_examples():
    """The commands of teachers.md, and torchrun's, have tests of their own. Those for a TPU need one."""
    for page in ("README.md", "fairseq.md", "checkpoints.md", "weights.md"):
        for index, block in enumerate(blocks(page, "sh")):
            if block.startswith(("fairseq-", "xentw ", "cp ")):
                yield pytest.param(block, id=f"{page}-{index}")


def tiny_run(model=TRANSFORMER):
    """What `...` stands for: a tiny model and one update."""
    return [*model, *COMMON, "--max-update", "1"]


@pytest.fixture(scope="module")
def baseline(data, tmp_path_factory):
    """A folder of checkpoints, for the commands that read one."""
    save_dir = tmp_path_factory.mktemp("baseline")
    train(data, save_dir, "--label-smoothing", 0.1, "--max-update", 1)
    return save_dir


@pytest.mark.parametrize("block", list(shell_examples()))
def test_shell_examples(block, data, tmp_path, request):
    model = TRANSFORMER
    if "sentence_prediction" in block:
        write_classification(tmp_path / "data-bin")
        model = CLASSIFIER
    else:
        shutil.copytree(data, tmp_path / "data-bin")
    if "checkpoints/" in block:
        shutil.copytree(request.getfixturevalue("baseline"), tmp_path / "checkpoints")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/train.quality").write_text("0.5\n" * 64)
    (tmp_path / "my_plugin").mkdir()
    (tmp_path / "my_plugin/__init__.py").write_text(blocks("fairseq.md", "py")[0])

    for line in block.replace("\\\n", "").splitlines():
        command, *arguments = shlex.split(line.replace("...", shlex.join(tiny_run(model))))
        if command == "cp":
            shutil.copy(*(tmp_path / path for path in arguments))
        else:
            result = run(command, *arguments, cwd=tmp_path)

    assert "WARNING | xentw" not in result.output
    if command == "fairseq-train":
        assert result.series("loss")[0] > 0
    elif command == "fairseq-validate":
        assert "nll_rare" in result.output
    else:
        assert (tmp_path / arguments[-1]).exists()


@pytest.mark.slow
def test_a_classifiers_data_is_made_as_the_page_says(tmp_path):
    for split in ("train", "valid"):
        (tmp_path / f"{split}.tsv").write_text("buy now\tspam\nsee you\tham\nsee me\tham\n")
    (block,) = (block for block in blocks("weights.md", "sh") if "input0" in block)
    splitting, *binarising = block.splitlines()
    subprocess.run(splitting, shell=True, cwd=tmp_path, check=True)
    for line in binarising:
        run(*shlex.split(line), cwd=tmp_path)
    training = blocks("weights.md", "sh")[0].replace("\\\n", "").replace("...", shlex.join(tiny_run(CLASSIFIER)))
    assert "ham 0.75 (n=2), spam 1.5 (n=1)" in run(*shlex.split(training), cwd=tmp_path).output


@pytest.mark.slow
def test_the_command_that_skips_repairs(data, tmp_path):
    shutil.copytree(data, tmp_path / "data-bin")
    (line,) = (line for line in commands("repairs.md") if line.startswith("XENTW_SKIP_REPAIRS="))
    setting, command, *arguments = shlex.split(line.replace("...", shlex.join(tiny_run())))
    name, value = setting.split("=")
    in_eights = ["--required-batch-size-multiple", 8]
    result = run(command, *arguments, *in_eights, cwd=tmp_path, env={name: value}, fresh=True)
    assert result.series("loss")[0] > 0
    assert "last_batch" not in result.output


def commands(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


@pytest.mark.host
@pytest.mark.slow
def test_getting_started_runs_as_written(text, tmp_path):
    (tmp_path / "text").mkdir()
    for file in text.iterdir():
        shutil.copy(file, tmp_path / "text" / file.with_suffix({".src": ".en", ".tgt": ".de"}[file.suffix]).name)
    printed = {}
    for line in commands("getting-started.md"):
        name, *arguments = shlex.split(line)
        if name in ("micromamba", "pip"):  # scripts/check-install installs
            continue
        if name.startswith(("fairseq-", "xentw")):
            printed[name] = run(name, *arguments, cwd=tmp_path).output
        else:
            printed[name] = subprocess.check_output(line, shell=True, cwd=tmp_path, text=True)
    assert all(
        f"| {key} " in printed["fairseq-train"] for key in ("nll_loss", "nll_rare", "nll_middle", "nll_frequent")
    )
    assert "BLEU4 = " in printed["tail"]
    translations = (tmp_path / "translations.de").read_text().splitlines()
    assert len(translations) == 20
    assert translations == pipeline.read_translations(tmp_path / "results")


@pytest.mark.slow
def test_the_commands_on_sweeps_run_with_a_small_model(data, tmp_path):
    launch_folder(tmp_path, data)
    printed = ""
    for name, *arguments in map(shlex.split, commands("sweeps.md")):
        printed += run(name, *arguments, *SMALL_MODEL * ("--config-dir" in arguments), cwd=tmp_path).output
    assert re.search(r"^rank .* nll_loss .* class_weight_scheme$", printed, re.MULTILINE)
    assert len(list(tmp_path.glob("multirun/*/*/optimization_results.yaml"))) == 1


def test_the_table_of_flags_is_up_to_date():
    updated = runpy.run_path(str(ROOT / "scripts/flag_table.py"))["updated_page"]()
    assert "| `--label-smoothing` | `0.0` |" in updated
    assert read("fairseq.md") == updated, "run scripts/flag_table.py"


def test_the_table_of_repairs_has_those_that_change_numbers():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("xentw/**/*.py"))
    announced = set(re.findall(r"(\w+)\.announce\(", sources)) & set(REPAIRS)
    section = read("repairs.md")
    first_column = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_column)) == announced != set()


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", read("CHANGELOG.md"), re.MULTILINE)[1] == xentw.__version__
    assert f'\nversion = "{xentw.__version__}"\n' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


def test_the_option_table_matches_the_function():
    parameters = list(inspect.signature(xentw.cross_entropy).parameters.values())[2:]
    rows = re.search(r"^\| option \| default .*\n((?:\|.*\n)+)", read("api.md"), re.MULTILINE)[1]
    documented = dict(re.findall(r"^\| `(\w+)` \| `(.+?)` \|", rows, re.MULTILINE))
    assert documented == {parameter.name: repr(parameter.default).replace("'", '"') for parameter in parameters}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(((?!https?:)[^)]+)\)", read(page))):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert page == "README.md" or f"({PAGES[page].relative_to(ROOT)})" in read("README.md")
