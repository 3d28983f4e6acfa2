"""Logged episodes: one type, a reader per format, reward schemes and samplers."""
