"""A policy's return from logs alone, with no environment."""
