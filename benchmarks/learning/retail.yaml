# The loop that retail.py runs. Choose its settings with --dev.
name: retail
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: retail
max_new_tokens: 224
max_episode_tokens: 3600
lora: {rank: 32, alpha: 32}
backend: {cache_tokens: 40000}
curate: {holdout: 0}
audit: {limit: 33}
sft:
  batch_size: 7
  lr: 1.5e-3
  # Gradients shrink once the format is learned, and Adam must soon forget the large ones.
  optim: {schedule: linear, warmup_steps: 4, beta1: 0.8, beta2: 0.95}
  save_every: 25
grpo:
  steps: 6
  prompts_per_step: 3
  group_size: 6
  max_staleness: 1
  lr: 1e-4
  optim: {schedule: linear, beta1: 0.5}
  save_every: 4
# In waves, so that later episodes are guessed from earlier ones.
eval: {max_episodes: 16}
gate: {metric: pass_rate}
