"""Provenance: the model, data, options and code that produced a run or an evaluation.

Resuming a run, reusing stored replies, the gate, promotion and the loop all compare this record
to decide whether two things are the same experiment. They differ in which parts must agree.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, NamedTuple, Self

from stemloop.records import Json
from stemloop.utils.secrets import HIDDEN, redact


class Part(Flag):
    """The groups that options fall into. Combine them with `|`."""

    MODEL = auto()  # compared by content, as is DATA
    DATA = auto()
    SETUP = auto()  # fixed for the whole of a run
    SAMPLING = auto()  # how replies are drawn
    LIMITS = auto()  # where an episode is cut off
    GRADER = auto()  # which environment and rewards
    REWARD_CODE = auto()
    ENVIRONMENT_CODE = auto()  # of tools, the episode's class and the user's agent
    TUNING = auto()  # every option that is not named below, such as `lr`
    RUNTIME = auto()  # how, and for how long, the work runs
    REPORTING = auto()


OPTIONS = {
    Part.MODEL: "model model_name teacher",
    Part.DATA: "data eval_data",
    Part.SETUP: "seed template_args lora eval_limit",
    Part.SAMPLING: "temperature request backend.dtype backend.quantize",
    Part.LIMITS: "max_new_tokens max_prompt_tokens max_episode_tokens max_turns "
    "episode_timeout tool_timeout",
    Part.GRADER: "env env_args rewards agent",
    Part.REWARD_CODE: "reward_code",
    Part.ENVIRONMENT_CODE: "environment_code",
    Part.RUNTIME: "backend registry steps save_every keep_checkpoints reward_workers max_episodes",
    Part.REPORTING: "out dashboard track",
}
PART_OF = {name: part for part, names in OPTIONS.items() for name in names.split()}
INPUTS = Part.MODEL | Part.DATA
# With the tasks, these decide what a model replies.
REPLIES = Part.MODEL | Part.SETUP | Part.SAMPLING | Part.LIMITS | Part.ENVIRONMENT_CODE
# These don't change what a command makes.
INCIDENTAL = Part.RUNTIME | Part.REPORTING
OPEN_ENDED = ("env_args", "rewards", "template_args", "request")  # maps with the user's own keys


def part_of(option: str) -> Part:
    return PART_OF.get(option) or PART_OF.get(option.partition(".")[0], Part.TUNING)


class Difference(NamedTuple):
    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        if part_of(self.key) in Part.REWARD_CODE | Part.ENVIRONMENT_CODE:
            return f"the {self.key.replace('_', ' ')} has changed"
        if part_of(self.key) not in INPUTS:
            return f"{self.key} was {self.was!r}, now {self.now!r}"
        if self.was == self.now:
            return f"the content of {self.key} ({self.now}) has changed"
        return f"{self.key} was {self.was}, now {self.now}"


@dataclass(frozen=True)
class Provenance:
    values: Json  # by dotted key, without secrets; an input's value is the hash of its content
    names: Mapping[str, str]  # of the inputs

    @classmethod
    def of(cls, options: Json, inputs: Mapping[str, Json], code: Json | None = None) -> Self:
        """`inputs` each have a `name` and a `sha256`. Without `code`, code is not compared."""
        stored = json.loads(json.dumps(redact(options), default=str))
        values = {key: v for key, v in flatten_config(stored).items() if part_of(key) not in INPUTS}
        names = {key: str(given.get("name")) for key, given in inputs.items()}
        values |= {"teacher": None} | {key: given.get("sha256") for key, given in inputs.items()}
        if "model" in inputs and not values["model"]:  # an endpoint is known by its name and URL
            values["model"] = names["model"] = f"{names['model']} at {options.get('model')}"
        return cls(values | (code or {}), names)

    def changes_since(self, earlier: "Provenance", parts: Part) -> list[Difference]:
        """The differences in `parts`.

        An option is skipped if only one side has it, as after an upgrade, or if its earlier value
        was hidden as a secret.
        """
        found = []
        for key in sorted(self.values.keys() | earlier.values.keys()):
            was, now = earlier._value(key), self._value(key)
            known = key in self.values and key in earlier.values
            known = (known or key.startswith(OPEN_ENDED)) and not (was == HIDDEN and now)
            if part_of(key) in parts and was != now and known:
                found.append(Difference(key, earlier.names.get(key, was), self.names.get(key, now)))
        return found

    def _value(self, key: str) -> Any:
        """In `request`, a null removes a field, which is not the same as leaving it unset."""
        removed = key.startswith("request.") and self.values.get(key, "") is None
        return "removed" if removed else self.values.get(key)

    def of_parts(self, parts: Part) -> Json:
        return {key: value for key, value in self.values.items() if part_of(key) in parts}

    def section(self, name: str) -> Json:
        keys = (key for key in self.values if key.startswith(f"{name}."))
        return {key.partition(".")[2]: self.values[key] for key in keys}

    @property
    def sampling(self) -> Json:
        """The settings that replies were drawn with, and that a promoted model is served with."""
        request, get = self.section("request"), self.values.get
        limit = request.get("max_completion_tokens", request.get("max_tokens"))
        return {
            "temperature": request.get("temperature", get("temperature")),
            "max_new_tokens": limit or get("max_new_tokens"),
            "template_args": self.section("template_args"),
            "precision": "4bit" if get("backend.quantize") == "4bit" else get("backend.dtype"),
        }


def evaluation_provenance(summary: Json) -> Provenance:
    inputs = {key: summary.get(key) or {} for key in ("model", "data")}
    return Provenance.of(summary.get("config") or {}, inputs, summary.get("code"))


def flatten_config(config: Json) -> Json:
    """{"algo": {"kl": 0}} as {"algo.kl": 0}, one level deep."""
    found: Json = {}
    for key, value in config.items():
        is_section = isinstance(value, dict)
        found |= {f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value}
    return found
