"""Experiments on real labels."""
