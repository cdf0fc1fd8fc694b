# LoRA GRPO of a 4B model on one 80 GB GPU, with the built-in sampler. Needs the "data" extra.
#   stemloop plan --config examples/scale/grpo-4b-one-gpu.yaml
#   stemloop grpo --config examples/scale/grpo-4b-one-gpu.yaml
# These settings pass plan, and have not been run on a GPU.
model: Qwen/Qwen3-4B
env: toolcall
data: hf:Agent-Ark/Toucan-1.5M,config=Qwen3,split=train,limit=10000
holdout: 0.02
eval_limit: 500
out: runs/grpo-4b

template_args:
  enable_thinking: false
max_prompt_tokens: 6000
max_new_tokens: 512

steps: 300
prompts_per_step: 32
group_size: 8
lr: 1e-5
eval_every: 50
save_every: 25

job:
  command: grpo
  nodes: 1
  gpus: 1
