"""The code of an exported MLflow model. It is copied there, beside the modules that it imports."""

import time
import uuid
from typing import Any

import mlflow
import numpy as np
import torch
import transformers
from mlflow.pyfunc.model import PythonModel
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, LogitsProcessor

from stemloop.chat.messages import call_message, clean_messages, to_openai_message
from stemloop.chat.template import ChatFormat
from stemloop.chat.tool_schemas import clean_tools
from stemloop.model.grammar import reply_grammar
from stemloop.model.grammar.matchers import matchers_of

DEFAULTS = {"temperature": 0.0, "top_p": 1.0, "max_tokens": 256}
CONSTRAINTS = ("response_format", "tool_choice", "parallel_tool_calls")


class GrammarMask(LogitsProcessor):
    """Leaves only the tokens that one reply's grammar allows next."""

    def __init__(self, tokenizer: Any, grammar: str, prompt_length: int) -> None:
        self.matcher, self.read = matchers_of(tokenizer).start(grammar), prompt_length

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.matcher.consume_tokens(input_ids[0, self.read :].tolist())
        self.read, mask = input_ids.shape[1], self.matcher.compute_bitmask()
        if self.matcher.is_error():
            raise ValueError("the schema is too complex for llguidance to follow")
        bits = np.frombuffer(mask, np.uint8)
        allowed = np.unpackbits(bits, count=scores.shape[1], bitorder="little")
        return scores.masked_fill(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)


class Chat(PythonModel):
    def load_context(self, context: Any) -> None:
        folder, device = context.artifacts["model"], "cuda" if torch.cuda.is_available() else "cpu"
        # By its own class, since `AutoModelForCausalLM` lacks some models that have a tower.
        model_class = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
        self.model = model_class.from_pretrained(folder, use_safetensors=True, use_kernels=False)
        eos = self.model.to(device).generation_config.eos_token_id
        self.model.generation_config = GenerationConfig()  # no top-k or penalty of its own
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.chat = ChatFormat(self.tokenizer, [eos] if isinstance(eos, int) else eos or [])

    # No type annotations: MLflow would validate requests against them.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """Return a chat completion for a request or a prompt, or a list for a list or table."""
        if hasattr(model_input, "to_dict"):
            model_input = model_input.to_dict("records")
        if isinstance(model_input, list):
            return [self._complete(request, params or {}) for request in model_input]
        return self._complete(model_input, params or {})

    def _complete(self, request: Any, params: dict[str, Any]) -> dict[str, Any]:
        if isinstance(request, str):
            request = {"messages": [{"role": "user", "content": request}]}
        # A table has NaN where a row has no value.
        given = {k: v for k, v in request.items() if v == v and v is not None}
        options = DEFAULTS | params | given
        supported = {*DEFAULTS, *CONSTRAINTS, "model", "messages", "tools"}
        if unsupported := {key for key in options if options[key]} - supported:
            raise ValueError(f"{min(unsupported)} is not supported")
        tools = clean_tools(options.get("tools"))
        prompt = self.chat.prompt(clean_messages(options.get("messages")), tools)
        grammar = reply_grammar(self.chat, prompt, tools, options)
        masks = [GrammarMask(self.chat.tokenizer, grammar, len(prompt))] if grammar else []
        sampling = {"temperature": float(options["temperature"]), "top_p": options["top_p"]}
        ids = torch.tensor([prompt], device=self.model.device)
        tokens = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=masks,
            max_new_tokens=int(options["max_tokens"]),
            eos_token_id=sorted(self.chat.stop),
            pad_token_id=min(self.chat.stop),
            **({"do_sample": True, "top_k": 0, **sampling} if options["temperature"] else {}),
        )[0, len(prompt) :].tolist()
        parsed = self.chat.parse(prompt, tokens, tools)
        message = call_message(parsed.content, parsed.calls)
        for call in message.get("tool_calls", []):
            call["id"] = f"call_{uuid.uuid4().hex[:24]}"
        ended = "tool_calls" if parsed.calls else "stop"
        finish = ended if tokens[-1] in self.chat.stop else "length"
        choice = {"index": 0, "message": to_openai_message(message), "finish_reason": finish}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "choices": [choice],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(tokens),
                "total_tokens": len(prompt) + len(tokens),
            },
        }


mlflow.models.set_model(Chat())
