# LoRA SFT of a 32B model on one node of 8 GPUs of 80 GB, on the output of `stemloop curate`.
#   stemloop plan --config examples/scale/sft-32b-lora.yaml
#   stemloop sft --config examples/scale/sft-32b-lora.yaml --data YOURS.jsonl
# These settings pass plan, and have not been run on a GPU.
model: Qwen/Qwen3-32B
data: runs/curate/train.jsonl
holdout: 0.02
out: runs/sft-32b

max_episode_tokens: 8192
epochs: 2
batch_size: 64
lr: 1e-4
eval_every: 50
save_every: 50

lora:
  rank: 32
  alpha: 64
optim:
  schedule: cosine
  warmup_steps: 10
backend:
  workers: 8
  token_budget: 8192
job:
  command: sft
  nodes: 1
  gpus: 8
