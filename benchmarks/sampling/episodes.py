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
from stemloop.chat.conversation import Conversation
from stemloop.chat.template import ChatFormat
from stemloop.records import ForwardBackwardOutput, SamplingParams, Turn
from stemloop.train.advantages import turns_to_data
from stemloop.workers.load_balancing import Router, partition_batch
from stemloop.workers.messages import ForwardBackward, Generate, Generated, PromptGroup
from stemloop.workers.transport import decode_reply, encode_reply, encode_request

GROUPS, GROUP, TURNS, PROMPT, MESSAGE = 8, 8, 6, 2000, 167
PARAMS = SamplingParams(MESSAGE, 1.0, frozenset())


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
                answer = encode_reply({0: Turn((), tokens, logprobs, "stop", 0)})
                with timing("template and tokenizer"):
                    prompt = conversation.prompt(messages)
                    chat.parse(prompt, tokens, [])
                    conversation.record_sampled(reply, tokens)
                with timing("routing, and messages to and from a sampler"):
                    router.pick(prompt, [0] * 16)
                    encode_request(Generate([PromptGroup(prompt, PARAMS, [(0, 0)])]))
                    decode_reply(answer, Generated)
                messages.append(reply)
                turns.append(Turn(prompt, tokens, logprobs, "stop", 0))
            with timing("the batch, and messages to and from the ranks"):
                data += turns_to_data(turns, 1 / 3000, 0.5)
    answer = encode_reply(ForwardBackwardOutput(0.0, [d.sampler_logprobs for d in data], 0, 0))
    with timing("the batch, and messages to and from the ranks"):
        partition_batch([datum.tokens[: datum.targets[-1]] for datum in data], 32)
        sent = encode_request(ForwardBackward(data))
        decode_reply(answer, ForwardBackwardOutput)
    sizes = {"tokens": len(data[0].tokens), "bytes to a rank": len(sent) // len(data)}
    times = {name: round(ms, 1) for name, ms in spent.items()}
    print(json.dumps(sizes | {"milliseconds": times}, indent=1))


if __name__ == "__main__":
    main()
