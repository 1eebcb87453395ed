# cohort symbolic-regression --config examples/symbolic-regression-ppo.yaml
# The same search with PPO, in steps that are small enough for a CPU.
algorithm: ppo
model: openai-community/gpt2
data: examples/data/power.csv
output_dir: runs/symbolic-regression-ppo
reward_floor: 0
invalid_reward: 0
init_kl_coef: 0
constant_bounds: [-100, 100]
batch_size: 64
mini_batch_size: 32
ppo_epochs: 1
max_steps: 100
learning_rate: 2.0e-4
temperature: 1
top_k: 0
top_p: 1
