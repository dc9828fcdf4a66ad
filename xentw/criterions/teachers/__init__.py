"""Teachers for distillation."""
