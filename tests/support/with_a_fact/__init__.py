"""A `--user-dir` with the criterion `with_a_fact`, whose checkpoints record the variable TEACHER."""

import os

from fairseq.criterions import register_criterion

from xentw.criterions import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion


@register_criterion("with_a_fact", dataclass=LabelSmoothedXentWConfig)
class CriterionWithAFact(LabelSmoothedXentWCriterion):
    def __init__(self, cfg, task):
        super().__init__(cfg, task)
        self.checkpoint_facts = {"teacher": os.environ["TEACHER"]}
