"""Hydra sweeps: running them, reading what they leave, and reporting on it."""
