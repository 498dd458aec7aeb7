from reward_recipes.tokens.templates import mark_second_segment

__all__ = ["mark_second_segment"]
