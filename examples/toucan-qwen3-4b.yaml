# stemloop grpo --config examples/toucan-qwen3-4b.yaml
# Meant for one 80 GB GPU and the "data" extra. These settings have not been run on a GPU.
model: Qwen/Qwen3-4B
env: toolcall
data: hf:Agent-Ark/Toucan-1.5M,config=Qwen3,split=train,limit=10000
holdout: 0.02 # whole conversations
eval_limit: 500
out: runs/toucan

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

algo:
  preset: dapo
backend:
  token_budget: 8192
