"""Writes docs/reference/models.md by trying each family's tiny model and chat template.

Those are the tests' own, so `make generate` puts tests/ on the path.
"""

from chat.formats import FAMILIES, SKETCHES, family_chat
from tiny_models import PUBLISHED, tiny_config

from scripts.generate_reference import FOLDER, NOTICE, table
from stemloop.model.policy import Layout
from stemloop.model.trial import try_on_tree

TARGET = FOLDER / "models.md"
REAL_WEIGHTS = {
    "Llama": "SmolLM2-135M and 360M",
    "Granite": "granite-4.0-350m, which has no Mamba layers",
}

INTRO = """# Model families

Stemloop has no list of allowed models. It [tries each
one](../architecture.md#which-models-share-prefixes) when it loads, and shares prefixes
if the results are right. Otherwise it says why, and takes the slower plain pass. The
families below are tested through `sft`, `grpo`, `eval`, `serve`, `export` and `plan`,
with tiny random weights."""

NOTES = """A family marked * is tested with a sketch of its chat template, and the others with the
real one. Templates differ between a family's sizes and releases, and Stemloop probes
the one that it is given. "built-in" means that it [adds a tool format](../rewards.md)
to the template. Reasoning reaches rewards in `<think>` tags, and clients
as `reasoning_content`. An unlisted format is learned from the template. Where that
fails, Stemloop warns, and sampled reasoning counts as the answer.

- **Calls are read strictly,** so that training does not reward a sloppy one. Of 227 cases
  from the parser tests of vLLM 0.36, 178 agree. Stemloop sees no call where one is
  unclosed, untagged, nameless or inside unfinished reasoning, or where its arguments
  are not valid in the family's syntax. Most other differences are values that vLLM
  types without a schema.
- **Reasoning in SFT rows** goes in a reply's `reasoning_content`, or in `<think>` tags.
  Early Gemma 4 templates have no place for text before a call, so that is left out.
- **Vision and audio towers** are loaded, never trained, and exported unchanged. Inputs
  are text only.
- **LoRA** reaches the language model's linear layers and routed experts. It leaves out
  routers, and the output projection of Mamba layers, which peft refuses. No
  load-balancing loss is added.
- **Adapters** load in plain peft. One for Qwen3.5 holds each weight under two names,
  because transformers names the layers differently with and without the tower.
  So peft warns of unexpected keys, which is harmless.
  Ministral 3 and Mistral Small have no causal class: use `PeftModel` on
  `AutoModelForImageTextToText`.
- **Checkpoints in FP8 or MXFP4** are dequantised as they load, so they need the memory
  of bf16.
- **Recurrent layers on a GPU** are slow without `flash-linear-attention` (Qwen) or
  `mamba-ssm` (Nemotron-H, Granite). Stemloop uses those if they are installed, which
  has never been tried. Models with recurrent layers or experts run without CUDA graphs.
- **LongRoPE,** as in Phi-4-mini, changes all positions once a sequence passes a length,
  4,096 there. A reply that crosses it is computed again. The learner then scores its
  first tokens as transformers does, with the long positions, and the importance weight
  corrects for that."""


def sharing(model_types: list[str]) -> str:
    trials = [try_on_tree(tiny_config(name)) for name in model_types]
    if not all(isinstance(trial, Layout) for trial in trials):
        return "no"
    return "yes, with states" if any(trial.states for trial in trials) else "yes"


def page() -> str:
    rows = []
    for name, model_types in PUBLISHED.items():
        chat = family_chat(name)
        reasoning = f"`{chat.reasoning_name}`" if chat.reasoning_name else "none"
        rows.append(
            [
                name + " *" * (name in FAMILIES and FAMILIES[name].template in SKETCHES),
                ", ".join(f"`{each}`" for each in model_types),
                sharing(model_types),
                chat.call_syntax_name,
                reasoning if " " not in reasoning else chat.reasoning_name,
                REAL_WEIGHTS.get(name, "random only"),
            ]
        )
    header = "family model_type sharing tools reasoning weights"
    return "\n\n".join([NOTICE, INTRO, table(header, rows), NOTES]) + "\n"


if __name__ == "__main__":
    TARGET.write_text(page(), "utf-8")
