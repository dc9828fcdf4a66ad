"""Which examples of an evaluation count, and which metric chooses the best checkpoint."""

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import TrainerState, TrainingArguments


def labels_that_count(
    accelerator: Accelerator, labels: Tensor, label_counts: Tensor | None, *, ranks_with_one_batch: int
) -> int | Tensor:
    """How many of a batch's flattened labels, from the first on, are not there just to fill the batch up.

    accelerate repeats examples so that the ranks' last batches have one size. `label_counts` has a number for each
    example if they are joined into one row; otherwise each row is an example. `ranks_with_one_batch` is above 1 under
    tensor parallelism.
    """
    state = accelerator.gradient_state
    is_filled_up = accelerator.num_processes > 1 and accelerator.even_batches and state.remainder > 0
    if not (state.end_of_dataloader and is_filled_up):
        return labels.numel()
    examples = len(labels) if label_counts is None else len(label_counts)
    on_earlier_ranks = examples * (accelerator.process_index // ranks_with_one_batch)
    real = max(0, state.remainder - on_earlier_ranks)
    return labels[:real].numel() if label_counts is None else label_counts[:real].sum()


def counted_positions(origin: Tensor, counted_labels: int | Tensor) -> Tensor:
    """A position whose label the model made up goes with the batch's first example."""
    return origin.clamp(min=0) < torch.as_tensor(counted_labels).to(origin.device)


def may_choose_by_nll(args: TrainingArguments, state: TrainerState) -> bool:
    """Whether the user has named no metric, and the best score so far compares with `eval_nll_loss`.

    transformers writes "loss" where the user named none. A resumed run may have chosen by `eval_loss` so far.
    """
    if not args.load_best_model_at_end or args.metric_for_best_model != "loss" or args.greater_is_better:
        return False
    if state.best_metric is None or state.best_metric == torch.inf:
        return True
    return any(entry.get("eval_nll_loss") == state.best_metric for entry in state.log_history)
