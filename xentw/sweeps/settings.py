"""Read a YAML file of Hydra's as text, without resolving or building anything."""

from pathlib import Path

import yaml

from xentw.repairs.hydra_jobs.settings import flatten

MAX_CONFIG_BYTES = 1_000_000  # A real one has about 7,000.


class _TextLoader(yaml.BaseLoader):
    """Loads strings, lists and mappings only. Hydra writes no aliases, and a few nested ones can fill the memory."""

    def compose_node(self, parent: yaml.Node | None, index: int) -> yaml.Node | None:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses an alias")
        return super().compose_node(parent, index)


def read_settings(folder: Path, name: Path) -> dict[str, str]:
    """The values in the file `folder / name`, by dotted key. A damaged file raises a ValueError that quotes `name`."""
    path = folder / name
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{name} is larger than {MAX_CONFIG_BYTES:,} bytes")
    try:
        config = yaml.load(path.read_bytes(), _TextLoader)
        if not isinstance(config, dict):
            raise yaml.YAMLError("it holds no keys")
        return {key: _as_text(value) for key, value in flatten(config).items()}
    except (yaml.YAMLError, RecursionError, OverflowError) as error:
        raise ValueError(f"{name} cannot be read: {' '.join(str(error).split())}") from None


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(str, value))}]"
    return str(value)
