"""The one mechanism by which xentw changes fairseq.

A repair is a generator. It gets its target module, and yields patches, or none where the fault is absent. The patches
are all checked before any is made, so a repair that does not fit a user's own fairseq is skipped whole. That is the
only failure that is passed over: once a repair is installed, an error in it is an error of the run.

    @repair("fairseq.trainer", protects=every_run)
    def short_groups(module):
        "One line for `xentw doctor`."

        def at_most_two(call, samples):  # names only the arguments that it reads
            short_groups.announce("at most two batches make an update")
            return call(samples=samples[:2])  # the original, with every other argument as given

        yield around(module.Trainer, "train_step", at_most_two)

A function of fairseq has one wrapper. Where it serves several repairs, each is a `step` that the wrapper calls.
"""

import contextlib
import enum
import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig

logger = logging.getLogger("xentw.repairs")


@dataclass(frozen=True)
class Call:
    """A call of the original function, to be made with every argument as given, but for the named changes."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def __call__(self, /, **changes: object) -> Any:  # fairseq's functions are untyped
        if not changes:
            return self.function(*self.args, **self.kwargs)
        bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        bound.arguments.update(changes)
        return self.function(*bound.args, **bound.kwargs)


@dataclass(frozen=True)
class Patch:
    """Set the attribute `name` of `owner`, a module or a class, to `value`."""

    owner: object
    name: str
    value: object


Patches = Iterator[Patch]


def around(owner: object, name: str, wrapper: Callable[..., object]) -> Patch:
    """Send calls of `owner.name` to `wrapper(call, ...)`, whose other parameters name the arguments that it reads.

    Raises if `owner` has no such function, or the function no such parameter.
    """
    stored = inspect.getattr_static(owner, name)
    original = stored.__func__ if isinstance(stored, staticmethod | classmethod) else stored
    signature = inspect.signature(original)
    _, *wanted = inspect.signature(wrapper).parameters
    for parameter in wanted:
        if parameter not in signature.parameters:
            raise TypeError(f"{name}{signature} has no parameter {parameter!r}")

    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = [bound.arguments[parameter] for parameter in wanted]
        return wrapper(Call(original, args, kwargs), *arguments)

    if original is stored:
        return Patch(owner, name, patched)
    return Patch(owner, name, type(stored)(patched))


class State(str, enum.Enum):
    """Each value is what `xentw doctor` prints."""

    WAITING = "waiting for its target"
    ACTIVE = "active"
    NOT_NEEDED = "not needed"
    SKIPPED = "skipped: XENTW_SKIP_REPAIRS"
    MISFIT = "skipped: does not fit"
    FAILED = "failed"


Generator = Callable[[ModuleType], Patches]
_Listed = TypeVar("_Listed", bound="Repair")
RunTest = Callable[["FairseqConfig"], bool]
AfterImport = Callable[[str, Callable[[ModuleType], None]], None]


def every_run(cfg: "FairseqConfig") -> bool:
    return True


@dataclass
class Repair:
    """What `@repair` makes of a function. See there for the first four fields."""

    target: str
    function: Callable[..., Any]
    is_feature: bool = False
    protects: RunTest | None = None
    state: State = State.WAITING
    cause: str = ""  # why it does not fit, or has failed
    announced: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def summary(self) -> str:
        first_line, _, _ = (self.function.__doc__ or "").partition("\n")
        return first_line

    @property
    def is_active(self) -> bool:
        return self.state is State.ACTIVE

    def install(self, module: ModuleType) -> None:
        try:
            patches = list(self.function(module))
        except Exception as error:
            self.state = State.MISFIT
            self.cause = repr(error)
            logger.info("xentw skips its repair %s, which does not fit this fairseq: %s", self.name, self.cause)
            return
        for patch in patches:
            setattr(patch.owner, patch.name, patch.value)
        self.state = State.ACTIVE if patches else State.NOT_NEEDED

    def announce(self, change: str) -> None:
        """Log that this repair is changing a run's numbers, and how to get fairseq's own. Once a run."""
        if change not in self.announced:
            self.announced.add(change)
            logger.info("repairing fairseq: %s (XENTW_SKIP_REPAIRS=%s turns this off)", change, self.name)


class RepairStep(Repair):
    """What `@step` makes of a function. It has no patches, and a call does nothing if it is skipped."""

    def install(self, module: ModuleType) -> None:
        self.state = State.ACTIVE

    def __call__(self, *arguments: object) -> None:
        if self.is_active:
            self.function(*arguments)


REPAIRS: dict[str, Repair] = {}
_after_import: AfterImport | None = None
_applied_by = ""


def repair(target: str, *, is_feature: bool = False, protects: RunTest | None = None) -> Callable[[Generator], Repair]:
    """Decorator: list a repair under its function's name. `xentw doctor` prints the first line of the docstring.

    Args:
        target: the module to wait for, and to pass to the generator.
        is_feature: whether it adds a feature of xentw's, and mends no fault. `XENTW_SKIP_REPAIRS=all` keeps those.
        protects: tells from a training run's config whether, without the repair, it would go wrong in silence. Such a
            run stops if the repair does not fit. Leave it out where the fault is an error in any case.
    """
    return lambda patches: _register(Repair(target, patches, is_feature=is_feature, protects=protects))


def step(function: Callable[..., None]) -> RepairStep:
    """Decorator: list a function that another's wrapper calls as a repair of its own, which can be skipped by name."""
    return _register(RepairStep(function.__module__, function))


def _register(new: _Listed) -> _Listed:
    if REPAIRS.setdefault(new.name, new) is new:  # A module that is imported again must not patch again.
        _schedule(new)
    return cast(_Listed, REPAIRS[new.name])


def apply(after_import: AfterImport, *, applied_by: str) -> None:
    """From now on, install each repair as soon as it has been defined and its target has been imported.

    Args:
        after_import: given a name and a callback, calls that with the module of that name, now or once it is imported.
        applied_by: the calling module, which a new process imports to get the same repairs.
    """
    global _after_import, _applied_by
    if _after_import is not None:
        return
    _after_import = after_import
    _applied_by = applied_by
    for listed in list(REPAIRS.values()):
        _schedule(listed)


def _schedule(listed: Repair) -> None:
    after_import = _after_import
    if after_import is None:
        return
    skipped = skipped_names()
    if listed.name in skipped or ("all" in skipped and not listed.is_feature):
        listed.state = State.SKIPPED
        return

    def wait_for_the_target(_: ModuleType) -> None:
        after_import(listed.target, listed.install)

    # The generator may use names that its own module defines further down.
    after_import(listed.function.__module__, wait_for_the_target)


def for_new_process(function: Callable[..., object]) -> Callable[..., object]:
    """`function`, in a form that brings the repairs along when it is sent to a spawned process.

    With the start-up hook off, nothing else would: receiving a function of xentw's imports the package, and fairseq
    then takes `--user-dir xentw` as done.
    """
    return functools.partial(_import_and_call, _applied_by, function)


def _import_and_call(module: str, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    importlib.import_module(module)
    return function(*args, **kwargs)


def use_the_imported_copy(function: str) -> None:
    """In a command run with `python -m`, which passes no import hook, take `function` from a repaired copy."""
    script = vars(sys.modules["__main__"])
    file = Path(script.get("__file__") or "")
    name = f"{file.parent.name}.{file.stem}"
    is_repaired = name.startswith("fairseq_cli.") and any(listed.target == name for listed in REPAIRS.values())
    if is_repaired and function in script:
        imported = importlib.import_module(name)
        if imported.__file__ and file.samefile(imported.__file__):
            script[function] = getattr(imported, function)


def skipped_names() -> set[str]:
    """The names in `XENTW_SKIP_REPAIRS`, in any case, with hyphens or underscores, between commas or spaces."""
    spelled = os.environ.get("XENTW_SKIP_REPAIRS", "").lower().replace("-", "_")
    return set(spelled.replace(",", " ").split())


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module or an object for the length of a block."""
    previous = getattr(owner, name)
    is_own = name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, previous)
        else:
            delattr(owner, name)
