env: retail
steps: 4 # enough to see it run; learning takes many more
prompts_per_step: 3
group_size: 4
max_staleness: 1
max_new_tokens: 128
max_episode_tokens: 2400
temperature: 0.8
lr: 1e-4
eval_every: 0
save_every: 2
