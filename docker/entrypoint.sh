#!/usr/bin/env bash
# Runs a command in CANN's environment.
# shellcheck source=/dev/null
source /usr/local/Ascend/ascend-toolkit/set_env.sh || exit
driver=/usr/local/Ascend/driver/lib64
export LD_LIBRARY_PATH="$driver/common:$driver/driver:$LD_LIBRARY_PATH"
exec "$@"
