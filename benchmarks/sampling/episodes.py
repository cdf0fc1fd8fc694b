"""The driver's CPU time for an episode of about 4,000 tokens. No model runs.

This is a floor: HTTP, threads, tools, rewards and the run's logs are left out.
"""

import argparse
import json
import random
import time
from collections import Counter
from contextlib import contextmanager

from transformers import AutoTokenizer

from benchmarks.common.workloads import filler
from stemloop.backends.fsdp.rpc import encoded
from stemloop.chat.conversation import Conversation
from stemloop.chat.template import ChatFormat
from stemloop.records import Turn
from stemloop.train.advantages import turns_to_data
from stemloop.workers.partition import spread
from stemloop.workers.routing import Router

GROUPS, GROUP, TURNS, PROMPT, MESSAGE = 8, 8, 6, 2000, 167


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = ChatFormat(AutoTokenizer.from_pretrained(parser.parse_args().model), uses_tools=False)
    rng, router, spent, data = random.Random(0), Router(), Counter(), []

    @contextmanager
    def timing(name: str):
        start = time.process_time()
        yield
        spent[name] += (time.process_time() - start) * 1000 / (GROUPS * GROUP)

    for opening in [filler(rng, PROMPT) for _ in range(GROUPS)]:
        for _ in range(GROUP):
            messages, conversation, turns = [], Conversation(chat, []), []
            for asked in [opening, *(filler(rng, MESSAGE) for _ in range(TURNS - 1))]:
                messages.append({"role": "user", "content": asked})
                reply = {"role": "assistant", "content": filler(rng, MESSAGE)}
                tokens = chat.encode(chat.reply_text(reply, []))
                logprobs = [-rng.random() for _ in tokens]
                answer = encoded([tokens, logprobs])
                with timing("template and tokenizer"):
                    prompt = conversation.prompt(messages)
                    chat.parse(prompt, tokens, [])
                    conversation.record_sampled(reply, tokens)
                with timing("routing, and JSON to and from a sampler"):
                    router.pick(prompt, [0] * 16)
                    encoded(prompt)
                    json.loads(answer)
                messages.append(reply)
                turns.append(Turn(prompt, tokens, logprobs, "stop", 0))
            with timing("the batch, and JSON to and from the ranks"):
                data += turns_to_data(turns, 1 / 3000, 0.5)
    answer = encoded([datum.sampler_logprobs for datum in data])
    with timing("the batch, and JSON to and from the ranks"):
        spread([datum.tokens[: datum.targets[-1]] for datum in data], 32)
        sent = encoded([vars(datum) for datum in data])
        json.loads(answer)
    sizes = {"tokens": len(data[0].tokens), "bytes to a rank": len(sent) // len(data)}
    times = {name: round(ms, 1) for name, ms in spent.items()}
    print(json.dumps(sizes | {"milliseconds": times}, indent=1))


if __name__ == "__main__":
    main()
