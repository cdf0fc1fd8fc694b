model: HuggingFaceTB/SmolLM2-135M-Instruct
epochs: 1
batch_size: 2
lr: 1e-3
optim:
  schedule: linear
  warmup_steps: 4
eval_every: 0
save_every: 20
