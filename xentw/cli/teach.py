"""`xentw teach`: save a teacher's likeliest classes at each target token, so that training need not run it."""

import argparse
import logging
import warnings
from pathlib import Path

from xentw.checks import check_number


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xentw teach",
        description="Run a translation or speech model over the data once, and write a folder for --teacher.",
        epilog="The task, its languages and its tags are the teacher's. To change them, add training's task flags. "
        "A text teacher of speech takes --task speech_to_text, and the --tokenizer and --bpe flags of its sources. "
        "After an interruption, the same command carries on.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("data", metavar="DATA", help="training's data folder, or several joined by colons")
    add("--teacher", required=True, metavar="CHECKPOINTS", help="a checkpoint, or an ensemble as a.pt:b.pt")
    add("--top-k", required=True, type=int, metavar="K", help="classes to keep for each token, at 5 bytes each")
    add("-o", "--output", required=True, type=Path, metavar="FOLDER", help="a new or an empty folder")
    add("--distillation-temperature", type=float, default=1.0, metavar="T", help="as in training (default: 1)")
    add("--teacher-data", metavar="DIR", help="the teacher's data folder, if its checkpoint does not identify it")
    add("--train-subset", default="train", metavar="SPLIT", help="as in training (default: train)")
    add("--valid-subset", default="valid", metavar="SPLITS", help="as in training (default: valid), or '' for none")
    add("--max-tokens", type=int, default=4096, metavar="N", help="the size of a batch (default: 4096)")
    add("--save-every", type=float, default=300, metavar="SECONDS", help="the most that a kill loses (default: 300)")
    add("--user-dir", metavar="DIR", help="code that defines the teacher's architecture or task")
    add("--cpu", action="store_true", help="do not use a GPU")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--fp16", action="store_true", help="run the teacher in float16")
    precision.add_argument("--bf16", action="store_true", help="run the teacher in bfloat16")
    return parser


def main(argv: list[str]) -> int:
    options, task_flags = _build_parser().parse_known_args(argv)
    check_number("--top-k", options.top_k, positive=True)
    check_number("--distillation-temperature", options.distillation_temperature, positive=True)
    check_number("--max-tokens", options.max_tokens, positive=True)
    check_number("--save-every", options.save_every)

    logging.basicConfig(level=logging.WARNING)  # or importing fairseq does it, at the DEBUG level
    warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")  # fairseq's, across the progress bar
    import torch
    from fairseq.utils import import_user_module

    import xentw.plugin  # noqa: F401
    from xentw.criterions.teachers.saving import Job, save_teacher

    dtype = torch.float32
    if options.fp16:
        dtype = torch.float16
    if options.bf16:
        dtype = torch.bfloat16
    job = Job(
        data=options.data,
        teacher=options.teacher,
        teacher_data=options.teacher_data,
        task_flags=task_flags,
        splits=[options.train_subset, *filter(None, options.valid_subset.split(","))],
        folder=options.output,
        top_k=options.top_k,
        temperature=options.distillation_temperature,
        max_tokens=options.max_tokens,
        seconds_between_parts=options.save_every,
        device=torch.device("cuda" if torch.cuda.is_available() and not options.cpu else "cpu"),
        dtype=dtype,
    )
    import_user_module(options)
    print(save_teacher(job))
    print(f"Train with --teacher {job.folder} --distillation-temperature {job.temperature}")
    return 0
