#!/usr/bin/env bash
# A recipe on several nodes, from a folder that all of them share, with the environment active:
#   sbatch accelerate_configs/slurm.sbatch recipes/llama70b_bt.yaml outputs/llama70b_bt [--key value ...]
# The run measures its disk, and saves and exits before the job's limit. Submit the same line again to resume.
# Not yet run on a cluster.
#SBATCH --job-name=reward-model
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
set -euo pipefail

recipe=$1 output_dir=$2
shift 2
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Two minutes are left for starting the ranks and for ending them. A job without a limit has no end time.
time_limit=()
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e)
if [[ $end =~ ^[0-9]+$ && $* != *--time_limit* ]]; then
  minutes=$(((end - $(date +%s)) / 60 - 2))
  time_limit=(--time_limit $((minutes > 0 ? minutes : 0)))
fi

exec srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --multi_gpu --same_network --main_process_ip "$first_node" \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
  -m reward_recipes train "$recipe" --output_dir "$output_dir" "${time_limit[@]}" "$@"
