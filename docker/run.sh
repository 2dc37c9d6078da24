#!/usr/bin/env bash
# `docker run` with this machine's cards and driver. It takes the arguments of `docker run`.
set -euo pipefail

if [[ ! -e /dev/davinci_manager ]]; then
    echo "No Ascend card: /dev/davinci_manager does not exist. Install the driver." >&2
    exit 1
fi
options=(--rm --shm-size 8g)
# Nodes reach each other only over the host's network. That opens all of a server's ports, so
# whoever publishes some, or names a network, keeps Docker's own.
network=(--network host)
for argument in "$@"; do
    case $argument in
    -p | -p[0-9]* | -P | --publish* | --net | --net=* | --network*) network=() ;;
    esac
done
for device in /dev/davinci[0-9]* /dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc; do
    options+=(--device "$device")
done
for path in /usr/local/dcmi /usr/local/bin/npu-smi /etc/ascend_install.info /etc/hccn.conf \
    /usr/local/Ascend/driver/{lib64,version.info,tools/hccn_tool}; do
    if [[ -e $path ]]; then
        options+=(--volume "$path:$path:ro")
    fi
done
exec docker run "${options[@]}" "${network[@]}" "$@"
