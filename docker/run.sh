#!/usr/bin/env bash
# `docker run` with this machine's cards and driver. It takes the arguments of `docker run`.
set -euo pipefail

if [[ ! -e /dev/davinci_manager ]]; then
    echo "No Ascend card: /dev/davinci_manager does not exist. Install the driver." >&2
    exit 1
fi
options=(--rm --shm-size 8g)
for device in /dev/davinci[0-9]* /dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc; do
    options+=(--device "$device")
done
for path in /usr/local/dcmi /usr/local/bin/npu-smi /etc/ascend_install.info \
    /usr/local/Ascend/driver/{lib64,version.info}; do
    if [[ -e $path ]]; then
        options+=(--volume "$path:$path:ro")
    fi
done
exec docker run "${options[@]}" "$@"
