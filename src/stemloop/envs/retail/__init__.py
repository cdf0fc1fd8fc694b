"""A support agent for a shop: six tools, a returns policy, two graders and a task generator."""

from stemloop.envs.retail.shop import Shop

__all__ = ["Shop"]
