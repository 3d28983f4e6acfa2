"""Gymnasium environments, made to look as the data does."""
