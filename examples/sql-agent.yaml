# A warm start and then GRPO, on a database of two tables: node bin/train.js sql-agent --config examples/sql-agent.yaml
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
questions_path: examples/sql/questions.json
db_dir: examples/sql/databases
warm_start: true
warm_start_epochs: 3
warm_start_learning_rate: 2e-4
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
max_episode_tokens: 320
max_steps: 2
logging_steps: 1
output_dir: runs/sql-agent
