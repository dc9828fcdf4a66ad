"""Stopping a run from inside its first step, for what only a batch or the model's output can show."""


class Refusal(RuntimeError):
    """For any error but a RuntimeError, fairseq's trainer writes a crash checkpoint."""
