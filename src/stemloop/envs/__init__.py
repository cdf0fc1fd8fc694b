"""Environments, tools, rewards and the built-in tasks. The names here are for subclasses of Env."""

from stemloop.envs.env import make_task, read_prompt
from stemloop.envs.tools import Tool
from stemloop.formats.readers import Row

__all__ = ["Row", "Tool", "make_task", "read_prompt"]
