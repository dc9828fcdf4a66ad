"""Which way imports point."""

import ast
import graphlib
from pathlib import Path

import pytest

from tests.support.commands import run

PACKAGE = Path(__file__).parents[1] / "xentw"
LAYERS = (
    "_compat checks files metrics kernels engine losses weights utils transformers trl "
    "repairs corpora checkpoints criterions tasks plugin sweeps demo cli"
).split()


def imported_names(path, at_run_time=False):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    if at_run_time:
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_part_has_a_layer():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == {
        "__init__",
        *LAYERS,
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_up(layer):
    rank = LAYERS.index(layer)
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for top, *rest in imported_names(path):
            assert not (top == "xentw" and rest and rest[0] in LAYERS[rank + 1 :]), f"{path} imports xentw.{rest[0]}"
            assert not (top.startswith("fairseq") and rank < LAYERS.index("repairs")), f"{path} imports fairseq"


def test_no_files_import_each_other():
    """Even inside a function, or by way of others. A package's `__init__` gathers its files, so it is left out."""
    files = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {}
    for module, path in files.items():
        imported = imported_names(path, at_run_time=True)
        names = {".".join(parts[:length]) for parts in imported for length in range(len(parts) + 1)}
        graph[module] = names & files.keys()
    assert sum(map(len, graph.values())) > len(files)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_library_works_with_torch_alone():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['numpy', 'numba', 'llvmlite', 'triton', 'fairseq']))\n"
        "import torch, xentw; print(xentw.cross_entropy(torch.zeros(1, 4), torch.tensor([0])))\n"
        "print(xentw.class_weights([3, 1], 'inverse'))"
    )
    output = run("python", "-c", code).output
    assert "tensor(1.3863)" in output
    assert "tensor([0.6667, 2.0000])" in output
    assert "cannot load its CPU kernels" in output
