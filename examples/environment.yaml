# GRPO in a guessing game: node bin/train.js --config examples/environment.yaml
# A model this small seldom calls a tool unless it has been shown how; see docs/supervised.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data/secrets.jsonl
environment: examples/environments/guess.js
max_turn_length: 48
max_completion_length: 256
max_steps: 3
logging_steps: 1
log_completions: true
save_strategy: "no"
output_dir: runs/guess
