"""Measuring a trained policy."""
