"""The folder of a sweep's job, and what an earlier job has left in it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xentw import files, metrics
from xentw._compat import hydra as hydra_compat
from xentw.repairs.hydra_jobs import inputs, settings
from xentw.repairs.hydra_jobs.objective import Objective

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig
    from omegaconf import DictConfig

CONFIG = "config.yaml"
_DIGESTS = "xentw-inputs.json"
_MAX_CHANGES_SHOWN = 6


@dataclass(frozen=True)
class JobFolder:
    cfg: "FairseqConfig"  # of the job that is about to run
    path: Path
    notes: Path | None  # `.hydra`, unless the user has turned it off
    save_dir: Path
    places: inputs.Places

    @classmethod
    def of(cls, cfg: "FairseqConfig", hydra: "DictConfig", path: Path) -> "JobFolder":
        """For the job that has the config `cfg` and the `hydra` section, and whose folder is `path`."""
        launch = Path(hydra.runtime.cwd)
        working = path if hydra_compat.runs_in_its_folder(hydra) else launch
        return cls(
            cfg=cfg,
            path=path,
            notes=None if hydra.output_subdir is None else path / hydra.output_subdir,
            save_dir=(working / cfg.checkpoint.save_dir).resolve(),
            places=inputs.Places(working=working, launch=launch),
        )

    def check(self) -> None:
        """Raise a ValueError if the job would resume another job, or overwrite its scores."""
        if self.notes is None:
            return
        earlier = self._earlier_config()
        if earlier is None:
            if any(self.save_dir.glob("checkpoint_last*.pt")):
                raise ValueError(
                    f"the job in {self.path} would resume a checkpoint in {self.save_dir}, whose settings are unknown; "
                    "name the hydra.sweep.dir of the sweep that wrote it, or another checkpoint.save_dir"
                )
            return
        found = settings.changes(earlier, self.cfg) + self._edited_files(self.notes)
        if len(found) > _MAX_CHANGES_SHOWN:
            found[_MAX_CHANGES_SHOWN:] = [f"and {len(found) - _MAX_CHANGES_SHOWN} more"]
        if found:
            raise ValueError(
                f"{self.path} holds a job with other settings ({'; '.join(found)}); name a new hydra.sweep.dir"
            )

    def objective(self) -> Objective:
        """The job's own. If it names none, it keeps that of the job which it resumes, whose scores then still count."""
        if self.cfg.checkpoint.best_checkpoint_metric == metrics.UNNAMED:
            earlier = self._earlier_config()
            if earlier is not None:
                return Objective.of(earlier)
        return Objective.of(self.cfg)

    def note_inputs(self) -> None:
        """Write down what `check` needs in order to see that a file of weights was edited."""
        if self.notes is not None:
            files.write_text(self.notes / _DIGESTS, json.dumps(inputs.digests(self.cfg, self.places)))

    def _earlier_config(self) -> "DictConfig | None":
        """None where nothing was noted, and where a job ended before it had anything to lose."""
        import yaml
        from omegaconf import OmegaConf

        if self.notes is None or not (self.notes / CONFIG).exists() or not self._has_results():
            return None
        try:
            return OmegaConf.load(self.notes / CONFIG)
        except (yaml.YAMLError, UnicodeDecodeError):
            raise ValueError(f"{self.notes / CONFIG} is damaged; delete {self.path} to train that job anew") from None

    def _has_results(self) -> bool:
        if any(self.save_dir.glob("checkpoint*.pt")) or any(self.path.rglob("checkpoint*.pt")):
            return True
        return any(b"begin validation on" in log.read_bytes() for log in self.path.glob("*.log"))

    def _edited_files(self, notes: Path) -> list[str]:
        if not (notes / _DIGESTS).exists():
            return []
        before = json.loads((notes / _DIGESTS).read_bytes())
        now = inputs.digests(self.cfg, self.places)
        return [f"the file of {key} has other contents" for key in now if before.get(key, now[key]) != now[key]]
