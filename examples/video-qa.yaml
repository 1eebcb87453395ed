# SOVA's published run, for two 80 GB GPUs: cohort video-qa --config examples/video-qa.yaml
# docs/video-qa.md says how to make the rows. All that is not here is the recipe's default.
model: Qwen/Qwen2.5-VL-7B-Instruct
data: clevrer/train-rows.json
output: runs/sova
paper_protocol: true
processes: 2
zero_stage: 3
offload: true
lambda_positive: 0.0625 # both 0 for the TW-GRPO control
lambda_negative: 0.03125
