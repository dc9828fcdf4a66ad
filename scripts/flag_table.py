"""Write the table of flags in docs/fairseq.md, from the configs of xentw's criterions and task.

python scripts/flag_table.py
"""

import dataclasses
import re
from pathlib import Path

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY
from fairseq.tasks import TASK_DATACLASS_REGISTRY

import xentw.plugin  # noqa: F401 (fills the registries)
from xentw import files
from xentw.criterions.flags import flag_name
from xentw.criterions.token_loss import LabelSmoothedXentWWithTermsConfig

PAGE = Path(__file__).resolve().parents[1] / "docs/fairseq.md"
_TABLE = re.compile(r"(?<=<!-- flags -->\n).*?(?=<!-- end -->)", re.DOTALL)


def own_fields(config: type) -> list[dataclasses.Field]:
    """The fields that xentw declares, in their order. One without help refers to a flag of fairseq's."""
    fairseqs = next(base for base in config.__mro__ if base.__module__.startswith("fairseq."))
    inherited = {field.name for field in dataclasses.fields(fairseqs)}
    return [field for field in dataclasses.fields(config) if field.name not in inherited and "help" in field.metadata]


def other_configs() -> dict[str, type]:
    """Each config that has other fields than the main criterion's, by the option that chooses it."""
    configs = {}
    for option, registry in (("--criterion", CRITERION_DATACLASS_REGISTRY), ("--task", TASK_DATACLASS_REGISTRY)):
        for name, config in sorted(registry.items()):
            if config.__module__.startswith("xentw.") and not issubclass(config, LabelSmoothedXentWWithTermsConfig):
                configs[f"{option} {name}"] = config
    return configs


def row(field: dataclasses.Field) -> str:
    is_unset = field.default is None or field.default is False
    default = "" if is_unset else f"`{field.default}`"
    meaning = re.sub(r"[<*|]", r"\\\g<0>", field.metadata["help"].replace("%%", "%"))
    return f"| `{flag_name(field.name)}` | {default} | {meaning} |"


def table() -> str:
    shared = own_fields(LabelSmoothedXentWWithTermsConfig)
    shared_names = {field.name for field in shared}
    lines = ["| flag | default | meaning |", "|---|---|---|", *map(row, shared)]
    for option, config in other_configs().items():
        lines.append(f"| | | **with `{option}`** |")
        lines += [row(field) for field in own_fields(config) if field.name not in shared_names]
    return "\n".join(lines)


def updated_page() -> str:
    return _TABLE.sub(lambda _: f"\n{table()}\n\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    files.write_text(PAGE, updated_page())
