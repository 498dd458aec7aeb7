"""A reward model as the reward of an RL trainer."""
