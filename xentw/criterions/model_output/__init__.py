"""What a criterion may take from a model."""
