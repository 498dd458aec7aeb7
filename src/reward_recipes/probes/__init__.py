"""The hack test: changes to a good response that a reward model should not prefer, and the tally of how they fare."""
