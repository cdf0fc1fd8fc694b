# Async LoRA GRPO of a 14B model on a Ray cluster of 4 nodes of 8 GPUs of 80 GB. Two nodes train,
# and two run vLLM, which samples up to two steps ahead.
#   stemloop plan --config examples/scale/grpo-14b-async.yaml
# Start it with `stemloop launch`, or on the cluster's head with --set backend.address=auto.
# `out` must be on shared storage. These settings pass plan, and have not been run on a GPU.
model: Qwen/Qwen3-14B
env: retail
out: runs/grpo-14b

template_args:
  enable_thinking: false
max_episode_tokens: 8192
max_new_tokens: 512
max_episodes: 1536 # the step that is trained on next, and two more

steps: 300
prompts_per_step: 64
group_size: 8
max_staleness: 2
lr: 1e-5
eval_every: 50
save_every: 25

lora:
  rank: 32
  alpha: 64
backend:
  kind: ray
  workers: 16
  engine: vllm
  engine_python: /opt/vllm/bin/python # vLLM needs an environment of its own, on every node
  samplers: 8
  tensor_parallel: 2
  env_workers: 8
  token_budget: 16384
job:
  command: grpo
  nodes: 4
  gpus: 8
