"""The GPU benchmark's model, its token ids, and how its parts are timed."""

import gc
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from benchmarks.common.workloads import GROUP, NEW_TOKENS, PROMPTS, RANK, WORDS
from stemloop.records import Datum

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
TINY = QWEN3_4B | {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
SYSTEM, QUESTION, REPLY = 605, 33, NEW_TOKENS["agent"]  # as the `agent` prompts are tokenised
TURNS, REPLIES, RESULTS = 6, (20, 200), (50, 400)  # an episode's lengths are uniform in these
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


@dataclass(frozen=True)
class Episode:
    prompt: list[int]
    turns: list[tuple[int, list[int]]]  # each reply's length, and the tool result that follows it


@dataclass(frozen=True)
class Setup:
    folder: str  # the model's
    tiny: bool
    repeats: int
    peak_flops: float

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    @property
    def config(self) -> Qwen3Config:
        return Qwen3Config(**(TINY if self.tiny else QWEN3_4B), eos_token_id=1, pad_token_id=1)

    def length(self, tokens: int) -> int:
        return max(tokens // 20, 1) if self.tiny else tokens

    def ids(self, rng: random.Random, tokens: int) -> list[int]:
        return rng.choices(range((TINY if self.tiny else QWEN3_4B)["vocab_size"]), k=tokens)


def save_model(setup: Setup) -> None:
    """Random weights, and a tokenizer with one token for each word."""
    config, dtype = setup.config, torch.float32 if setup.tiny else torch.bfloat16
    torch.manual_seed(0)
    with torch.device(setup.device):
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(setup.folder)
    words = ["<|im_start|>", "<|im_end|>", "system", "user", "assistant", *WORDS]
    words += [f"w{i}" for i in range(len(words), config.vocab_size)]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[-1]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(words[:2])
    PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=words[1], pad_token=words[1], chat_template=TEMPLATE
    ).save_pretrained(setup.folder)


def agent_batch(setup: Setup, seed: int) -> list[Datum]:
    rng, data = random.Random(seed), []
    system, weights = setup.ids(rng, SYSTEM), [0.0] * (SYSTEM + QUESTION) + [1.0] * REPLY
    for _ in range(PROMPTS):
        prompt = system + setup.ids(rng, QUESTION)
        for _ in range(GROUP):
            data.append(Datum(prompt + setup.ids(rng, REPLY), weights, rng.uniform(-1, 1)))
    return data


def episodes(setup: Setup, seed: int, tasks: int) -> list[Episode]:
    """A group of episodes for each task, all under one system prompt."""
    rng = random.Random(seed)

    def turn() -> tuple[int, list[int]]:
        reply, result = (setup.length(rng.randint(*span)) for span in (REPLIES, RESULTS))
        return reply, setup.ids(rng, result)

    system = setup.ids(rng, SYSTEM)
    prompts = [system + setup.ids(rng, rng.randint(20, 80)) for _ in range(tasks)]
    return [Episode(p, [turn() for _ in range(TURNS)]) for p in prompts for _ in range(GROUP)]


def episode_batch(setup: Setup, seed: int, tasks: int) -> list[Datum]:
    rng, data = random.Random(-1 - seed), []
    for episode in episodes(setup, seed, tasks):
        tokens, weights = list(episode.prompt), [0.0] * len(episode.prompt)
        for reply, result in episode.turns:
            tokens += setup.ids(rng, reply) + result
            weights += [1.0] * reply + [0.0] * len(result)
        end = -len(episode.turns[-1][1])
        data.append(Datum(tokens[:end], weights[:end], rng.uniform(-1, 1)))
    return data


def conversation(setup: Setup, seed: int, tokens: int) -> Datum:
    """One long chain, in which 100 tokens of every 300 are the model's."""
    weights = [float((tokens - 1 - i) % 300 < 100) for i in range(1, tokens)]
    return Datum(setup.ids(random.Random(seed), tokens), [0.0, *weights], 1.0)


def tree_flops(config: Qwen3Config, data: list[Datum]) -> int:
    """What a LoRA pass over the tree needs, forward and back. Padding and repeats don't count."""
    nodes: dict[tuple[int, int], int] = {}
    pairs, scored = 0, set()
    for datum in data:
        node = -1
        for depth, token in enumerate(datum.tokens[:-1], 1):
            pairs += depth * ((node, token) not in nodes)
            node = nodes.setdefault((node, token), len(nodes))
            if datum.weights[depth]:
                scored.add(node)
    hidden, layers = config.hidden_size, config.num_hidden_layers
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    widths = [queries, keys, keys, queries, *[config.intermediate_size] * 3]
    per_node = layers * sum(4 * hidden * width + 6 * RANK * (hidden + width) for width in widths)
    head = 4 * hidden * config.vocab_size
    return per_node * len(nodes) + head * len(scored) + 12 * layers * queries * pairs


def peak_gb() -> float:
    return torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else 0.0


def timed(work: Callable[[int], object], repeats: int) -> tuple[dict, list]:
    """The timing and each later run's result. `work` gets the run's number; run 0 warms up."""
    on_cuda, seconds, results = torch.cuda.is_initialized(), [], []
    wait = torch.cuda.synchronize if on_cuda else lambda: None
    gc.collect()
    if on_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for run in range(1 + repeats):
        wait()
        start = time.perf_counter()
        results.append(work(run))
        wait()
        seconds.append(time.perf_counter() - start)
    first, *rest = seconds
    return {"seconds": median(rest), "all": rest, "first": first, "peak_gb": peak_gb()}, results[1:]
