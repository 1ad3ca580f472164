#!/usr/bin/env bash
# The launcher behind dist_train.sh and dist_test.sh. Usage: torchrun.sh PROCESSES SCRIPT [ARGUMENT...]
set -euo pipefail
python=${PYTHON:-python}
checkout_python="$(dirname "$0")/../.venv/bin/python"
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $checkout_python ]]; then
    python=$checkout_python
fi
# How long a stopped job gets to finish its step and save. torchrun's own default is 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-300}
exec "$python" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    --nproc_per_node="$1" "${@:2}"
