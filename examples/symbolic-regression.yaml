# cohort symbolic-regression --config examples/symbolic-regression.yaml
# Teaches GPT-2 to write formulas, then searches with GRPO. For a table of your own, add --data.
model: openai-community/gpt2
data: examples/data/power.csv
output_dir: runs/symbolic-regression
# Any R² above 0 counts, and an invalid formula is no worse than a useless one.
reward_floor: 0
invalid_reward: 0
constant_bounds: [-100, 100]
# Keeps the model near its warm start, so that it goes on trying other formulas once it has a fair one.
beta: 1
