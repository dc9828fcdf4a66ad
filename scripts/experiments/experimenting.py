"""What the experiments share: their options, a folder that an interrupted run can pick up, and their tables."""

import argparse
import contextlib
import hashlib
import json
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from xentw import files

Scores = dict[str, float]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, found {text}")
    return int(text)


def make_parser(description: str, output: str, data: str | None = None) -> argparse.ArgumentParser:
    """The data is parallel text, unless `data` describes another kind."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help=data or "folder of tokenised text: train, dev or valid, and test")
    if data is None:
        parser.add_argument("--source", required=True, help="suffix of the source files")
        parser.add_argument("--target", required=True, help="suffix of the target files")
    parser.add_argument("--output", type=Path, default=Path(output), help="folder for every step")
    return parser


def digest(text: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(text).encode()).hexdigest()


def claim_output(output: Path, settings: dict[str, object]) -> None:
    """Refuse a folder that holds anything but earlier steps of this same experiment."""
    record = output / "settings.json"
    output.mkdir(parents=True, exist_ok=True)
    if not any(output.iterdir()):
        files.write_text(record, json.dumps(settings))
    elif not record.is_file() or json.loads(record.read_text()) != settings:
        raise ValueError(f"{output} holds other files, or a run with other settings; name another --output")


@contextlib.contextmanager
def unfinished(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which gets its name only once it is whole."""
    draft = folder.with_suffix(".unfinished")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    draft.rename(folder)


def measured_once(record: Path, measure: Callable[[], Scores]) -> Scores:
    """What `measure` returns. It is kept in the file `record`, and read from there the next time."""
    if not record.exists():
        scores = measure()
        files.write_text(record, json.dumps(scores))
        print(f"{record}: {', '.join(f'{name} {value:g}' for name, value in scores.items())}", flush=True)
    return json.loads(record.read_text())


def mean_and_spread(values: Sequence[float], form: str = ".1f") -> str:
    """The spread is the sample standard deviation. `form` is the format of the mean."""
    mean = format(statistics.mean(values), form)
    if len(values) == 1:
        return mean
    return f"{mean} ± {format(statistics.stdev(values), form.removeprefix('+'))}"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def write_results(output: Path, results: object, table: str) -> None:
    files.write_text(output / "results.json", json.dumps(results, indent=1))
    files.write_text(output / "results.md", table)
    print(f"\n{table}\nWrote results.json and results.md in {output}")


def run_script(main: Callable[[], None]) -> None:
    """Bad input ends in one line, not in a traceback."""
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
