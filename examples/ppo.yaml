# PPO that teaches GPT-2 to write few words: node bin/train.js --config examples/ppo.yaml
algorithm: ppo
model: openai-community/gpt2
data: examples/data/sums.jsonl
reward: length
target_length: 6
stop_strings: ["\n"]
max_completion_length: 16
batch_size: 16
mini_batch_size: 8
ppo_epochs: 2
init_kl_coef: 0.02
learning_rate: 2e-5
max_steps: 12
logging_steps: 1
save_strategy: "no"
output_dir: runs/ppo
