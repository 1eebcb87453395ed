# olmOCR 2's published run, for eight 80 GB GPUs: cohort ocr --config examples/ocr.yaml
# It began from a model that had had supervised training on pages. Give that as --model, and its wording as --prompt-file.
model_name: Qwen/Qwen2.5-VL-7B-Instruct
train_bench_data_folder: bench_data
output_dir: runs/ocr
processes: 8
vllm_mode: server # one samples and seven train
gradient_accumulation_steps: 28
beta: 0.01
reward_bench: 1
reward_front_matter: 1
reward_eos: 1
scoring: upstream # as published; strict is safer to train on
