"""Calls whose scores have yet to be computed. `plans.py` chooses how, and `passes.py` carries the plan out."""
