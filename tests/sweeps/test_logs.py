import pytest

from xentw.sweeps import logs

HEADERS = ["2026-01-01 10:00:05 | INFO | valid | ", "[2026-01-01 10:00:05,000][valid][INFO] - "]
MESSAGES = [
    '{"epoch": 2, "valid_loss": "5.1", "valid_name": "a | b", "valid_wps": null, "valid_num_updates": "8"}',
    "epoch 002 | valid on 'valid' subset | loss 5.1 | num_updates 8",
    "epoch 002:      8 / 9 loss=5.1, num_updates=8",
]


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("message", MESSAGES)
def test_every_layout_gives_the_same_numbers(header, message):
    line = logs.parse_line(f"{header}{message}\n")
    line.record.pop("epoch", None)
    assert line == logs.LogLine(logger="valid", message=message, record={"loss": 5.1, "num_updates": 8})


def test_only_whole_measurements_of_the_logger_are_records(tmp_path):
    line = HEADERS[0] + MESSAGES[0]
    others = [line[:-9], line.replace("| valid |", "| train |"), HEADERS[0] + "begin validation", "Traceback"]
    (tmp_path / "log").write_text("\n".join([line, *others, HEADERS[0] + MESSAGES[1]]))  # The last may go on as 80.
    assert logs.read_records(tmp_path / "log", "valid") == [{"epoch": 2, "loss": 5.1, "num_updates": 8}]
