"""Stop a run whose repairs are not those that its user expects."""

from types import ModuleType
from typing import TYPE_CHECKING

from xentw.repairs.patching import REPAIRS, Call, Patches, State, around, repair, skipped_names

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig
    from fairseq.trainer import Trainer


@repair("fairseq.trainer", is_feature=True)
def repair_checks(module: ModuleType) -> Patches:
    """Stop at an unknown name in XENTW_SKIP_REPAIRS, and when a repair that a run relies on does not fit."""
    from fairseq import tasks

    # Every command that runs a model sets up a task first. To check at import would break `import fairseq`.
    def with_known_names(call: Call) -> object:
        check_skipped_names()
        return call()

    def begin_run(call: Call, self: "Trainer") -> None:
        for listed in REPAIRS.values():
            listed.announced.clear()  # Each job of a sweep has a log of its own.
        call()
        check_fit(self.cfg)

    yield around(tasks, "setup_task", with_known_names)
    yield around(module.Trainer, "__init__", begin_run)


def check_skipped_names() -> None:
    """Raise ValueError for an unknown name in XENTW_SKIP_REPAIRS, since a misspelled repair would stay on."""
    known = ["all", *sorted(REPAIRS)]
    if unknown := sorted(skipped_names().difference(known)):
        raise ValueError(
            f"XENTW_SKIP_REPAIRS: there is no repair {', '.join(map(repr, unknown))}. "
            f"Remove it, or choose from {', '.join(known)}"
        )


def check_fit(cfg: "FairseqConfig") -> None:
    """Raise RuntimeError if the run `cfg` relies on a repair that does not fit this fairseq."""
    misfits = [listed for listed in REPAIRS.values() if listed.state is State.MISFIT]
    misfits = [listed for listed in misfits if listed.protects is not None and listed.protects(cfg)]
    if not misfits:
        return
    causes = "".join(f"\n  {misfit.name}: {misfit.summary} It fails with {misfit.cause}" for misfit in misfits)
    names = ",".join(sorted(skipped_names().union(misfit.name for misfit in misfits)))
    raise RuntimeError(
        f"this run could go wrong in silence, since repairs that it relies on do not fit this fairseq:{causes}\n"
        f"Use a fairseq that xentw supports or, if yours has no such fault, set XENTW_SKIP_REPAIRS={names}"
    )
