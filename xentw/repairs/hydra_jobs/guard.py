"""The guard of a sweep: a folder that holds results is resumed only by a job with the same settings and inputs.

It runs inside each job, just before Hydra replaces the config in the job's `.hydra` folder.
"""

import json
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from xentw import files
from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs import command, inputs, settings
from xentw.repairs.hydra_jobs.objective import JobObjective
from xentw.repairs.patching import Call, Patches, around, repair

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig
    from omegaconf import DictConfig

Digests = dict[str, str]  # of the inputs' contents, by their keys in the config

_CONFIG = "config.yaml"
_DIGESTS = "xentw-inputs.json"
_NO_SCORE = "xentw-no-score"  # an empty file, there until the job has returned a score
_OWNER = "xentw-job"  # a link to the job, in a `save_dir` outside the job's folder
_MAX_CHANGES_SHOWN = 6


@repair(command.MODULE, is_feature=True, protects=command.in_a_sweep)
def hydra_sweeps(_: ModuleType) -> Patches:
    """Stop a job of a `--multirun` that would resume another, and write each file in `.hydra` whole or not at all."""
    from hydra.core import utils
    from omegaconf import OmegaConf

    def save_whole(call: Call, cfg: "DictConfig", filename: str, output_dir: Path) -> None:
        output_dir.mkdir(parents=True, exist_ok=True)
        if filename == _CONFIG and "checkpoint" in cfg and command.in_a_sweep(cfg):
            try:
                JobObjective.of(cfg).write_into(cfg)  # Hydra then gives this `cfg` to the job.
                _claim_folder(cfg)
            except ValueError as error:
                command.stop(str(error))
        files.write_text(output_dir / filename, OmegaConf.to_yaml(cfg))

    yield around(utils, hydra_compat.SAVE_CONFIG, save_whole)


def notes_folder() -> Path:
    """The `.hydra` folder of the job that is running."""
    from hydra.core.hydra_config import HydraConfig

    hydra = HydraConfig.get()
    if hydra.output_subdir is None:
        command.stop("a sweep tells its jobs apart by their .hydra folders; leave out hydra.output_subdir=null")
    return hydra_compat.job_folder(hydra) / hydra.output_subdir


def note_score(notes: Path) -> None:
    """Record that the job has a result to lose, even if it saves no checkpoint."""
    (notes / _NO_SCORE).unlink(missing_ok=True)


def _claim_folder(cfg: "FairseqConfig") -> None:
    """Store the digests of this job's inputs. Raises a ValueError if its folders hold the results of another."""
    from hydra.core.hydra_config import HydraConfig

    hydra = HydraConfig.get()
    job = hydra_compat.job_folder(hydra).resolve()
    notes = notes_folder()
    save_dir = Path(cfg.checkpoint.save_dir).resolve()
    sweep = Path(hydra.runtime.cwd, hydra.sweep.dir).resolve()
    digests = inputs.digests(cfg, sweep, save_dir)

    if not (notes / _CONFIG).exists():
        if any(save_dir.glob("checkpoint_last*.pt")):
            raise ValueError(
                f"the job in {job} would resume another job's checkpoint in {save_dir}; "
                "give each job a checkpoint.save_dir of its own, such as the default"
            )
        (notes / _NO_SCORE).touch()
    elif any(save_dir.glob("checkpoint*.pt")) or any(job.rglob("checkpoint*.pt")) or not (notes / _NO_SCORE).exists():
        stored_config, stored_digests = _read_notes(notes, job)
        settings.state_old_counts(stored_config, cfg, save_dir / "checkpoint_last.pt")
        _check_same_job(cfg, digests, stored_config, stored_digests, job)
        digests = stored_digests | digests  # An input that is missing now must have its old contents when it is back.
    if not cfg.checkpoint.no_save and not save_dir.is_relative_to(job):
        _claim_save_dir(save_dir, job)
    files.write_text(notes / _DIGESTS, json.dumps(digests))


def _read_notes(notes: Path, job: Path) -> tuple["DictConfig", Digests]:
    """The config and the digests of the job that last ran in the folder `job`."""
    import yaml
    from omegaconf import OmegaConf

    try:
        digests = json.loads((notes / _DIGESTS).read_bytes()) if (notes / _DIGESTS).exists() else {}
        return OmegaConf.load(notes / _CONFIG), digests
    except (yaml.YAMLError, ValueError):
        raise ValueError(f"{notes} is damaged; delete {job} to train that job anew") from None


def _check_same_job(
    cfg: "FairseqConfig", digests: Digests, stored_config: "DictConfig", stored_digests: Digests, job: Path
) -> None:
    by_contents = sorted(digests.keys() & stored_digests.keys())
    found = [f"{key} has other contents" for key in by_contents if digests[key] != stored_digests[key]]
    found += settings.changes(stored_config, cfg, apart_from=by_contents)
    if len(found) > _MAX_CHANGES_SHOWN:
        found[_MAX_CHANGES_SHOWN:] = [f"and {len(found) - _MAX_CHANGES_SHOWN} more"]
    if found:
        raise ValueError(f"{job} holds a job with other settings ({'; '.join(found)}); name a new hydra.sweep.dir")


def _claim_save_dir(save_dir: Path, job: Path) -> None:
    """Link `save_dir` to `job`. Making a link is atomic, so of two jobs that start at once only one succeeds."""
    save_dir.mkdir(parents=True, exist_ok=True)
    owner = save_dir / _OWNER
    try:
        owner.symlink_to(os.path.relpath(job, save_dir))
    except FileExistsError:
        if owner.resolve() != job:
            raise ValueError(
                f"the jobs in {job} and {owner.resolve()} share {save_dir}; give each a checkpoint.save_dir of its "
                f"own, such as the default. If that job has moved or is gone, delete {owner}"
            ) from None
