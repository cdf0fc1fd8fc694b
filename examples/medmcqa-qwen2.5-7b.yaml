# stemloop grpo --config examples/medmcqa-qwen2.5-7b.yaml
# Meant for one 80 GB GPU and the "data" extra. These settings have not been run on a GPU.
model: Qwen/Qwen2.5-7B-Instruct
env: mcq
data: hf:openlifescienceai/medmcqa,split=train
eval_data: hf:openlifescienceai/medmcqa,split=validation
eval_limit: 1000
out: runs/medmcqa

steps: 300
prompts_per_step: 32
group_size: 8
max_new_tokens: 512
lr: 1e-5
eval_every: 50
save_every: 25

optim:
  schedule: cosine
  warmup_steps: 10
backend:
  token_budget: 8192
