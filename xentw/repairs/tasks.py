"""Repairs of single tasks."""

from argparse import ArgumentParser
from types import ModuleType
from typing import TYPE_CHECKING

from xentw.repairs.patching import Call, Patches, around, repair, swapped

if TYPE_CHECKING:
    from fairseq.tasks.translation import TranslationTask


@repair("fairseq.tasks.translation")
def upsample_primary(module: ModuleType) -> Patches:
    """Read `train` once beside `train1`, where the default `--upsample-primary` would repeat it -1 times."""

    def once(call: Call, self: "TranslationTask") -> None:
        call()
        if getattr(self.cfg, "upsample_primary", None) == -1:
            self.cfg.upsample_primary = 1

    yield around(module.TranslationTask, "__init__", once)


@repair("fairseq.tasks.translation_from_pretrained_bart")
def mbart_task(module: ModuleType) -> Patches:
    """Give mBART's task the `args` that it reads, which its parent class calls `cfg`."""

    def keep_args(call: Call, self: "TranslationTask") -> None:
        call()
        if not hasattr(self, "args"):
            self.args = self.cfg

    yield around(module.TranslationFromPretrainedBARTTask, "__init__", keep_args)


@repair("fairseq.tasks.denoising")
def denoising_flags(module: ModuleType) -> Patches:
    """Let the denoising tasks declare `--max-source-positions` after the model has."""

    def override_the_models(call: Call, parser: ArgumentParser) -> None:
        options = getattr(parser, "_optionals", parser)  # A parser hands each new flag to this group.
        with swapped(options, "conflict_handler", "resolve"):
            call()

    if "add_args" in vars(module.DenoisingTask):
        yield around(module.DenoisingTask, "add_args", override_the_models)
