# One round: learn from what the server recorded, and replace support@prod if the result is better.
name: support
traces: runs/loop/traffic.jsonl
eval_data: runs/loop/held-out.jsonl
registry: runs/loop/registry
env: toolcall
max_new_tokens: 32
optim: {schedule: linear}
curate: {unrated: drop, holdout: 0}  # the gate has tasks of its own
sft: {epochs: 1, lr: 5e-4}
grpo: {steps: 3, lr: 2e-5}
gate: {metric: pass_rate}
