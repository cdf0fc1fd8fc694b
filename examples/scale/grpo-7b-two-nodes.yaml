# GRPO of a 7B model's full weights on 2 nodes of 8 GPUs of 80 GB. Needs the "data" extra.
# Each of the 16 ranks samples with the built-in engine, then trains its share by FSDP2.
#   stemloop plan --config examples/scale/grpo-7b-two-nodes.yaml
# Start it with `stemloop launch`, or with torchrun on each node. `out` must be on shared storage.
# These settings pass plan, and have not been run on a GPU.
model: Qwen/Qwen2.5-7B-Instruct
env: mcq
data: hf:openlifescienceai/medmcqa,split=train
eval_data: hf:openlifescienceai/medmcqa,split=validation
eval_limit: 1000
out: runs/grpo-7b

max_prompt_tokens: 1024
max_new_tokens: 1024

steps: 300
prompts_per_step: 128
group_size: 8
lr: 1e-6
eval_every: 50
save_every: 50

lora:
  rank: 0
backend:
  token_budget: 16384 # every pack gathers the whole model twice, so few large packs are faster
job:
  command: grpo
  nodes: 2
  gpus: 8
