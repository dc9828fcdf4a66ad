"""The fairseq criterions, their config and their metrics."""
