"""A teacher whose likeliest classes are columns of the batch."""

from dataclasses import dataclass

from torch import Tensor

from xentw import TopK
from xentw.transformers.batches import TEACHER_CLASSES
from xentw.transformers.faults import Faults
from xentw.transformers.labels import NOWHERE, TrackedLabels


@dataclass(frozen=True)
class SavedLesson:
    top: TopK  # a row for each of the batch's flattened labels
    shares_classes: bool = False

    def rows_for(self, labels: TrackedLabels, kept: Tensor, faults: Faults) -> TopK:
        origin = labels.origin.flatten()
        message = f"the model scores labels that are not in the batch, so {TEACHER_CLASSES} cannot teach them"
        faults.note((kept & (origin == NOWHERE)).any(), message)
        return TopK(self.top.classes.to(origin.device)[origin], self.top.log_probs.to(origin.device)[origin])
