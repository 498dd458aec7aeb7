from reward_recipes.models.head import HeadKind

__all__ = ["HeadKind"]
