env: retail
steps: 6
prompts_per_step: 4
group_size: 4
max_staleness: 1
max_new_tokens: 128
max_episode_tokens: 2200 # with the longest conversation, this bounds training memory
temperature: 0.8
lr: 1e-4
eval_every: 0
save_every: 2
