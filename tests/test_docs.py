"""The manual is true: its examples run, its tables match the code, and its links lead somewhere."""

import inspect
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import xentw
from tests.support.classification import CLASSIFIER, write_classification
from tests.support.commands import run
from tests.support.sweeps import SMALL_MODEL, launch_folder
from tests.support.training import COMMON, TRANSFORMER
from xentw.cli import pipeline

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def read(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def table(page, first_column):
    return dict(re.findall(rf"^\| `({first_column})` \| `?(.+?)`? \|", read(page), re.MULTILINE))


# The examples of transformers.md download models: tests/transformers runs them on tiny ones.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "transformers.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page, "python"):
        exec(block, namespace)
    assert "torch" in namespace


# The commands of the other pages need a cluster, or have tests of their own.
SHELL_EXAMPLES = [
    pytest.param(block, id=f"{page}-{index}")
    for page in ("README.md", "flags.md", "weights.md", "files.md", "utilities.md")
    for index, block in enumerate(blocks(page, "sh|bash"))
    if "fairseq-train" in block
]


@pytest.mark.parametrize("block", SHELL_EXAMPLES)
def test_shell_examples(block, text, data, tmp_path):
    """`...` stands for a tiny model and one update."""
    model = TRANSFORMER[2:] if "--arch" in block else TRANSFORMER
    if "sentence_prediction" in block:
        write_classification(tmp_path / "data-bin")
        model = CLASSIFIER
    elif "fairseq-preprocess" in block:
        for split in ("train", "valid"):
            shutil.copy(text / f"{split}.src", tmp_path / f"{split}.en")
            shutil.copy(text / f"{split}.tgt", tmp_path / f"{split}.es")
            (tmp_path / f"{split}.links").write_text("0-0 1-1\n" * (text / f"{split}.src").read_text().count("\n"))
        model = [*model, "--decoder-layers", "5"]
    else:
        shutil.copytree(data, tmp_path / "data-bin")
        (tmp_path / "corpus").mkdir()
        (tmp_path / "corpus/train.quality").write_text("0.5\n" * 64)
    for line in block.replace("\\\n", "").splitlines():
        command, *arguments = shlex.split(line.replace("...", shlex.join([*model, *COMMON, "--max-update", "1"])))
        if command == "cp":
            shutil.copy(*(tmp_path / path for path in arguments))
        else:
            result = run(command, *arguments, cwd=tmp_path)
    assert result.series("loss")[0] > 0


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
    shown = blocks("sweeps.md", "text")[0].splitlines()[0]
    assert f"\n{shown}\n" in f"\n{printed}"
    assert len(list(tmp_path.glob("multirun/*/*/optimization_results.yaml"))) == 1


def test_the_flag_tables_match_the_configs():
    pinned = (ROOT / "tests/public_names.txt").read_text(encoding="utf-8")
    words = {"None": "none", "False": "off"}
    expected = {
        "--" + key.replace("_", "-"): words.get(default, default.strip("'"))
        for key, default in re.findall(r" has (\w+)=(.*)", pinned)
        if "${" not in default  # fairseq's own flags
    }
    assert table("flags.md", r"--[\w-]+") == expected


def test_the_option_table_matches_the_function():
    parameters = list(inspect.signature(xentw.cross_entropy).parameters.values())[2:]
    documented = table("api.md", r"(?!cpu|triton|lean|reference)\w+")
    assert documented == {parameter.name: repr(parameter.default).replace("'", '"') for parameter in parameters}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(((?!https?:)[^)]+)\)", read(page))):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert page == "README.md" or f"(docs/{page})" in read("README.md")
