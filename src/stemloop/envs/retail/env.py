"""The `retail` environment, which joins the shop's tools, the graders and the task generator."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stemloop.chat.message_formats import decode_json
from stemloop.envs import Row, Tool, make_task, read_prompt
from stemloop.envs.env import Env
from stemloop.envs.retail import grader_published, grader_strict
from stemloop.envs.retail.generator import generate
from stemloop.envs.retail.labels import customer_message, read_labels
from stemloop.envs.retail.prompt import SYSTEM, TOOLS
from stemloop.envs.retail.scripted_agents import PROBES, expert, faulty_expert
from stemloop.envs.retail.shop import Shop
from stemloop.envs.retail.validation import check_tables
from stemloop.errors import InputError, unknown
from stemloop.formats.fields import scenario_cluster
from stemloop.records import Json, Task, Trace

GRADERS = ("strict", "published")
DUPLICATED_FIELDS = ("system_prompt", "user_message", "task_id")  # in a public row's metadata
NO_SHOP = "this row has no shop of its own; pass its database with --env-arg db=PATH"


class Retail(Env):
    """`db` is the shop's JSON file, for rows without a shop of their own, like the public ones."""

    default_max_new_tokens = 1536
    default_max_episode_tokens = 16384
    generated_splits = ("train", "dev", "test")
    faulty_reference = staticmethod(faulty_expert)

    def __init__(self, db: str | Path | None = None, grader: str = "strict") -> None:
        if grader not in GRADERS:
            raise InputError(unknown("grader", str(grader), GRADERS))
        if not isinstance(db, str | Path | None):
            raise InputError(f"db must be the path of a JSON file, not {db!r:.80}")
        self.shop, self.grader = None if db is None else Shop.load(db), grader
        super().__init__(
            tools=[self._make_tool(name) for name in TOOLS],
            rewards={"resolution": self._grade},
            threshold=0.8,
            system_prompt=SYSTEM,
            reference=expert,
            probes=PROBES,
        )

    def _make_tool(self, name: str) -> Tool:
        def bind(arguments: Json, task: Task, state: Any) -> Callable[[], Json]:
            return partial(self._shop_of(task).call, name, arguments)

        description, fields = TOOLS[name]
        parameters = {"type": "object", "properties": fields, "required": list(fields)}
        return Tool(name, description, parameters, bind)

    def _shop_of(self, task: Task) -> Shop:
        shop = Shop(task.info["shop"]) if task.info.get("shop") else self.shop
        if shop is None:
            raise InputError(NO_SHOP)
        return shop

    def _grade(self, task: Task, trace: Trace) -> dict[str, float]:
        labels = read_labels(task.info)
        if self.grader == "strict":
            return grader_strict.grade(labels, self._shop_of(task), customer_message(task), trace)
        names = [call["name"] for call in trace.tool_calls]
        return grader_published.grade(labels, names, trace.answer)

    def tasks_from_row(self, row: Row) -> list[Task]:
        row = _flatten_public_row(row)
        task = make_task(row, read_prompt(row, self.system_prompt, whole_turn=True))
        labels = read_labels(task.info)
        if task.info.get("shop"):
            task.info["shop"] = check_tables(decode_json(task.info["shop"], "shop"))
        elif self.shop:
            task.info["db_hash"] = self.shop.digest  # so that a resume notices another database
        else:
            raise ValueError(NO_SHOP)
        known = labels.order_id in self._shop_of(task).tables["orders"]
        if self.grader == "strict" and labels.actions and not known:
            raise ValueError(f"its order_id, {labels.order_id!r}, is not in the shop's database")
        if task.cluster is None and (cluster := scenario_cluster(task.info)):
            task = replace(task, cluster=cluster)
        return [self.with_tools(task)]

    def generate_tasks(self, split: str, count: int, seed: int) -> list[Task]:
        return [self.with_tools(generate(split, seed, index)) for index in range(count)]


def _flatten_public_row(row: Row) -> Row:
    """Convert a row of the public data set, {"input", "metadata"}, to the generator's format."""
    fields = dict(row.fields)
    if "input" in fields:
        fields.setdefault("prompt", fields.pop("input"))
    metadata = decode_json(fields.pop("metadata", None) or {}, "metadata")
    if not isinstance(metadata, dict):
        raise ValueError("metadata must be an object")
    labels = {key: value for key, value in metadata.items() if key not in DUPLICATED_FIELDS}
    return replace(row, fields=labels | fields)
