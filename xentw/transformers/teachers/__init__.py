"""Teachers of a transformers model: a live one, whether it fits its student, and saving one."""
