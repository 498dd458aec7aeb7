"""Prompts to labelled pairs: the four steps, and the labelling page."""
