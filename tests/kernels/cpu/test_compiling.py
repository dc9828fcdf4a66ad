"""The cache of compiled kernels: whatever is wrong with it costs a compile, never a run or a result."""

import contextlib
import importlib
import os
import re
import resource
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

import xentw
from tests.support.commands import run
from xentw.kernels import cpu
from xentw.kernels.cpu import compiling
from xentw.kernels.cpu.compiling import cache_state, compiled


def first(values):
    return values[0]


def use(dtype=np.uint16):
    """Call a kernel as a new process would, check its result, and tell whether it came from the cache."""
    kernel, values = compiled(first), np.array([-1], np.int16).view(dtype)
    assert kernel(values) == values[0]  # the same bits are 65535 or -1, as the two 16-bit floats differ
    return bool(kernel.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))  # which Numba reads again when it compiles
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path / "xentw"


@contextlib.contextmanager
def no_room():
    """Writes fail after 100 bytes, as on a full disk, even for root."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_doctor_names_the_folder(folder):
    assert str(folder) in xentw.kernels.describe_backends()["cpu"]


def test_a_kernel_is_compiled_once_for_each_dtype(folder, caplog):
    assert [use(np.uint16), use(np.int16), use(np.uint16), use(np.int16)] == [False, False, True, True]
    assert len(list(folder.iterdir())) == 2
    assert cache_state() == f"kernels are kept in {folder}"
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def flip_a_bit(content):
    position = content.index(b"\x7fELF") + 100 if b"\x7fELF" in content else len(content) // 2
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "one bit of the machine code": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_replaced(folder, caplog, damage):
    use()
    (path,) = folder.iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [use(), use()] == [False, True]
    assert f"{path} is damaged" in caplog.text


def test_a_file_never_serves_another_dtype(folder):
    use(np.uint16)
    use(np.int16)
    one, other = folder.iterdir()
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0])
    one.write_bytes(contents[1])
    assert [use(np.uint16), use(np.int16)] == [False, False]


def test_first_compiles_that_do_not_see_each_other_write_different_files(folder, tmp_path):
    use(np.uint16)
    folder.rename(tmp_path / "unseen")
    use(np.int16)
    for path in (tmp_path / "unseen").iterdir():
        path.replace(folder / path.name)
    assert [use(np.uint16), use(np.int16)] == [True, True]


@pytest.mark.parametrize(("owner", "name"), [(compiling, "_SOURCES"), (numba, "__version__"), (np, "__version__")])
def test_an_upgrade_compiles_again(folder, monkeypatch, owner, name):
    use()
    monkeypatch.setattr(owner, name, getattr(owner, name) + "1")
    assert not use()


def test_a_change_to_a_kernels_own_file_compiles_again(folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for number in (1, 22):
        (tmp_path / "a_kernel_elsewhere.py").write_text(f"NUMBER = {number}\ndef constant(): return NUMBER")
        importlib.invalidate_caches()
        assert compiled(importlib.import_module("a_kernel_elsewhere").constant)() == number
        del sys.modules["a_kernel_elsewhere"]


def test_a_file_that_can_be_neither_read_nor_replaced(folder, caplog):
    use()
    (path,) = folder.iterdir()
    path.unlink()
    path.mkdir()  # permissions would not stop root
    assert not use()
    assert str(path) in caplog.text
    assert list(folder.iterdir()) == [path]


def test_a_full_disk(folder, caplog, capsys):
    with no_room():  # capsys keeps the output out of files
        cached, state = use(), cache_state()
    assert not cached
    assert str(folder) in caplog.text
    assert "compiled anew in every run" in state
    assert not list(folder.iterdir())
    assert [use(), use()] == [False, True]


def test_a_folder_that_cannot_be_made(folder):
    folder.touch()
    assert [use(), use()] == [False, False]
    assert "compiled anew in every run" in cache_state()
    assert str(folder) in cache_state()


def test_doctor_says_when_numba_has_other_hooks(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba.core.caching", None)
    assert [use(), use()] == [False, False]
    assert "compiled anew in every run (this version of Numba" in cache_state()


def test_a_closure_is_refused():
    index = 0
    with pytest.raises(TypeError, match="closure"):
        compiled(lambda values: values[index])


RACER = """
import sys, numpy as np
from tests.kernels.cpu.test_compiling import compiled, first
print(flush=True), input()
for dtype in sys.argv[1:]:
    compiled(first)(np.zeros(1, dtype))
"""


@pytest.mark.slow
def test_processes_that_compile_at_once(folder):
    orders = [["uint16", "int16"], ["int16", "uint16"]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(subprocess.Popen([sys.executable, "-c", RACER, *o], **pipes)) for o in orders]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            os.write(racer.stdin.fileno(), b"\n")
    assert [racer.returncode for racer in racers] == [0, 0]
    assert len(list(folder.iterdir())) == 2
    assert [use(np.uint16), use(np.int16)] == [True, True]


LOSS = """
import torch, xentw
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    print(xentw.cross_entropy(torch.zeros(2, 21), torch.tensor([0, 1]), backend="cpu"))
print("compiled" if compiles.buffer else "loaded")
"""


@pytest.mark.slow
def test_a_fresh_process_loads_the_real_kernels():
    xentw.cross_entropy(torch.zeros(2, 21), torch.tensor([0, 1]), backend="cpu")
    assert run("python", "-c", LOSS).output.split()[-2:] == ["tensor(3.0445)", "loaded"]


def test_a_disabled_compiler_is_an_obstacle(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert "NUMBA_DISABLE_JIT" in cpu.obstacle(torch.device("cpu"), torch.float32)


@pytest.mark.slow
def test_without_a_compiler_the_loss_falls_back_and_says_why():
    code = (
        "import torch, xentw\n"
        "print(xentw.cross_entropy(torch.zeros(2, 21), torch.tensor([0, 1])))\n"
        "print('doctor:', xentw.kernels.describe_backends()['cpu'])"
    )
    output = run("python", "-c", code, env={"NUMBA_DISABLE_JIT": 1}).output
    assert "tensor(3.0445)" in output
    assert re.search("RuntimeWarning: .*NUMBA_DISABLE_JIT", output)
    assert re.search("doctor: unavailable.*NUMBA_DISABLE_JIT", output)


@pytest.mark.slow
def test_the_loss_outlives_an_emptied_cache(folder):
    run("python", "-c", LOSS)
    paths = list(folder.iterdir())
    for path in paths:
        path.write_bytes(b"")
    output = run("python", "-c", LOSS).output
    assert output.split()[-2:] == ["tensor(3.0445)", "compiled"]
    assert paths
    assert all(f"{path} is damaged" in output and path.stat().st_size for path in paths)


@pytest.mark.slow
def test_kernels_run_on_a_baseline_processor_with_nowhere_to_cache():
    code = (
        "import torch, xentw\n"
        "for dtype in torch.float32, torch.float16:\n"
        "    print(xentw.cross_entropy(torch.zeros(2, 21, dtype=dtype), torch.tensor([0, 1]), label_smoothing=0.1))"
    )
    nowhere = {"NUMBA_CACHE_DIR": f"{os.devnull}/cache"}
    output = run("python", "-c", code, env={"NUMBA_CPU_NAME": "generic"} | nowhere).output
    assert output.count("tensor(3.0445)") == 2
