"""The built-in `triage` environment: turn a customer's message into the right tool call.

Messages are generated from a seed, and each split has different wordings.
"""

import random
import re

from stemloop.chat.messages import call_message
from stemloop.envs.toolcall import ToolCall
from stemloop.records import Json, Task

TOOLS = {
    "track": "Say where an order is.",
    "stop": "Cancel an order.",
    "refund": "Give money back.",
}
EXAMPLES = {
    "track": ("Track order 512, I have waited 9 days.", 512),
    "refund": ("Refund order 846, it cost 30 dollars.", 846),
    "stop": ("Cancel order 377, I picked 2 by mistake.", 377),
}
WORDINGS = {
    "track": {
        "train": [
            "Where is my order {}?",
            "Has order {} shipped yet?",
            "When will order {} arrive?",
            "Can you track order {} for me?",
            "I am still waiting for order {}.",
            "What is the status of order {}?",
            "Is order {} on its way?",
            "Any news on the delivery of order {}?",
            "Order {} has not come yet.",
            "Tell me how far order {} has got.",
        ],
        "dev": [
            "How long until order {} gets here?",
            "Please check where order {} is now.",
            "Did you send out order {} already?",
            "I need a delivery date for order {}.",
        ],
        "test": [
            "Could you find out where order {} is?",
            "When should I expect order {}?",
            "I would like a shipping update on order {}.",
            "Order {} still hasn't arrived, where is it?",
            "Is order {} out for delivery?",
        ],
    },
    "stop": {
        "train": [
            "Please cancel order {}.",
            "I no longer want order {}.",
            "Stop order {} before it ships.",
            "Do not send order {}.",
            "I changed my mind about order {}.",
            "Call off order {}, please.",
            "I placed order {} by mistake.",
            "Can order {} still be cancelled?",
            "Drop order {}, I don't need it.",
            "Withdraw order {} for me.",
        ],
        "dev": [
            "Please stop order {}, it was an accident.",
            "I want order {} cancelled.",
            "Don't ship order {} after all.",
            "Scrap order {}, I no longer need it.",
        ],
        "test": [
            "I would like to cancel order {}.",
            "Could you stop order {} from going out?",
            "I don't want order {} any more.",
            "Order {} was a mistake, please call it off.",
            "Is it too late to cancel order {}?",
        ],
    },
    "refund": {
        "train": [
            "I want a refund for order {}.",
            "Order {} came broken, pay me back.",
            "Give me my money back for order {}.",
            "Please reimburse me for order {}.",
            "Order {} was faulty and I want to be repaid.",
            "Return my payment for order {}.",
            "Can I get order {} refunded?",
            "Credit my card for order {}, it is damaged.",
            "I sent order {} back and need my money.",
            "You owe me the price of order {}.",
        ],
        "dev": [
            "Order {} does not work, so refund it.",
            "I expect my money back on order {}.",
            "Pay me back what order {} cost.",
            "Order {} is cracked, please repay me.",
        ],
        "test": [
            "Could you refund order {}?",
            "Order {} arrived damaged, I'd like my money returned.",
            "I would like to be reimbursed for order {}.",
            "Put the money for order {} back on my card.",
            "Order {} is defective, so I need a refund.",
        ],
    },
}
# Sentences with a number that is not the order's.
ASIDES = {
    "train": [
        "I live in flat {}.",
        "My customer number is {}.",
        "It cost {} dollars.",
        "Call me on extension {}.",
        "I have {} loyalty points.",
        "This is ticket {}.",
    ],
    "dev": ["I am in room {}.", "My member code is {}.", "The total was {} euros."],
    "test": [
        "My house number is {}.",
        "My account is {}.",
        "I paid {} pounds.",
        "I used coupon {}.",
    ],
}


def _call(tool: str, order: int) -> Json:
    return {"name": tool, "arguments": {"order": order}}


def _tools() -> list[Json]:
    schema = {"type": "object", "properties": {"order": {"type": "integer"}}}
    return [
        {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
        for name, text in TOOLS.items()
    ]


def _few_shot_prompt() -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": "Answer each customer with a tool call."}]
    for tool, (text, order) in EXAMPLES.items():
        messages += [{"role": "user", "content": text}, call_message("", [_call(tool, order)])]
    return messages


def _wrong_call(task: Task) -> Json:
    """A call with the message's other number, or to another tool."""
    (right,) = task.info["expected_calls"]
    tool, order = right["name"], right["arguments"]["order"]
    numbers = map(int, re.findall(r"\d+", task.messages[-1]["content"]))
    wrong = [_call(tool, number) for number in numbers if number != order]
    return random.Random(order).choice(wrong + [_call(t, order) for t in TOOLS if t != tool])


class Triage(ToolCall):
    default_max_new_tokens = 32
    generated_splits = ("train", "dev", "test")
    skips_unlabelled_rows = True
    faulty_reference = staticmethod(_wrong_call)

    def generate_tasks(self, split: str, count: int, seed: int) -> list[Task]:
        rng = random.Random(f"triage {split} {seed}")
        tasks = []
        for i in range(count):
            tool = list(TOOLS)[i % len(TOOLS)]
            wordings = WORDINGS[tool][split]
            wording = i // len(TOOLS) % len(wordings)
            order, other = rng.sample(range(100, 1000), 2)
            sentences = [wordings[wording].format(order), rng.choice(ASIDES[split]).format(other)]
            rng.shuffle(sentences)
            messages = [*_few_shot_prompt(), {"role": "user", "content": " ".join(sentences)}]
            info = {"expected_calls": [_call(tool, order)]}
            cluster = f"{split}-{tool}-{wording}"
            tasks.append(Task(f"{split}-{i}", messages, _tools(), info, cluster))
        return tasks
