"""Calls with DTensors."""
