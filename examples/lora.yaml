# GRPO on a LoRA adapter: node bin/train.js --config examples/lora.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data/sums.jsonl
chat: true
reward: math
lora_r: 16
merge_lora: true
beta: 0.01
max_completion_length: 24
max_steps: 8
logging_steps: 1
output_dir: runs/lora
