# Supervised training on prompts and completions: node bin/train.js --config examples/sft.yaml
algorithm: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data/sums.jsonl
chat: true
learning_rate: 1e-4
num_train_epochs: 2
logging_steps: 1
save_strategy: "no"
output_dir: runs/sft
