"""Loads the xentw plugin right after fairseq is imported."""
