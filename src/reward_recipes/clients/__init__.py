"""Asking models: for samples, grades and rewards, here or over HTTP, with every finished call stored."""
