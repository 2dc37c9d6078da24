#!/usr/bin/env bash
# Installs the plugin, and all that it needs on a card, into the environment of $PYTHON.
# The images run it, and so can a machine that has CANN. docs/install.md describes the variables.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=docker/versions.env
source "$here/versions.env"
python=${PYTHON:-python3}
triton_ascend=${TRITON_ASCEND_VERSION:-$TRITON_ASCEND}

install() {
    "$python" -m uv pip install --python "$python" "$@"
}

# xgrammar asks for stock Triton, which would write over triton-ascend.
install_without_triton() {
    install --excludes <(echo triton) "$@"
}

# The build that pip would choose is CUDA's, beside which torch_npu aborts.
step_torch() {
    install --index-url "$TORCH_INDEX_URL" "torch==$TORCH+cpu" "torchvision==$TORCHVISION+cpu"
}

# From source, without kernels: the published wheel needs CUDA. Without isolation the build uses
# the torch above. Its optional Rust front end is left out.
step_vllm() {
    install "setuptools>=77.0.3,<81" setuptools-scm setuptools-rust wheel jinja2 packaging numpy
    VLLM_TARGET_DEVICE=empty CARGO=false install --no-deps --no-build-isolation \
        --no-binary vllm --reinstall-package vllm "vllm==$VLLM"
    # Now the build's dependencies: the source archive lists CUDA's.
    install_without_triton "vllm==$VLLM+empty" "torch==$TORCH"
}

step_torch_npu() {
    # The rest is what CANN's own Python tools import.
    install_without_triton "torch_npu==$TORCH_NPU" attrs decorator scipy
}

# Without its dependencies: it asks for stock Triton too, though it holds all of Triton's files.
step_triton() {
    "$python" -m uv pip uninstall --python "$python" triton triton-ascend
    install --no-deps "triton-ascend==$triton_ascend"
    install pybind11
}

step_plugin() {
    install --reinstall-package vllm-ascend-spec "$here/.."
}

# For disaggregation and the Mooncake store. Each build of Mooncake installs the same package.
step_mooncake() {
    install "mooncake-transfer-engine-npu==$MOONCAKE" "vllm-router==$VLLM_ROUTER"
}

# For --attention-backend FLASH_ATTN: only the interface and the chips that the plugin uses. Unless
# forced to build, its setup.py downloads a wheel from elsewhere.
step_flash_attn() {
    install "setuptools>=77.0.3,<81" packaging psutil
    BISHENG=$(command -v bisheng) PATH="$here/cxx20:$PATH" FLASH_ATTENTION_FORCE_BUILD=TRUE \
        FLASH_ATTN_BUILD_VERSION=v3 FLASH_ATTN_BUILD_NPU=910 \
        install --no-deps --no-build-isolation --no-cache --reinstall-package flash-attn-npu \
        "flash-attn-npu==$FLASH_ATTN_NPU"
}

# What tests/ needs. The two reference implementations pin other releases of torch.
step_tests() {
    install_without_triton --requirements "$here/../pyproject.toml" --extra test "modelscope>=1.18.1"
    install --no-deps --constraints "$here/../constraints.txt" dflash speculators hs-connectors
}

[[ $# -gt 0 ]] || set -- torch vllm torch_npu triton plugin
for step; do
    if ! declare -F "step_$step" >/dev/null; then
        echo "No step is named '$step'." \
            "Choose from: torch vllm torch_npu triton plugin mooncake flash_attn tests." >&2
        exit 2
    fi
    if [[ $step == torch && -z ${TORCH_INDEX_URL:-} ]]; then
        echo "Set TORCH_INDEX_URL to the index of PyTorch's CPU builds (docs/install.md)." >&2
        exit 2
    fi
    if [[ $step == triton ]] && ! printf '%s\n' "$TRITON_ASCEND" "$triton_ascend" | sort -CV; then
        echo "The plugin needs triton-ascend $TRITON_ASCEND or later. Unset TRITON_ASCEND_VERSION." >&2
        exit 2
    fi
    if [[ $step == flash_attn ]] && ! command -v bisheng >/dev/null; then
        echo "flash-attn-npu needs CANN's compiler, bisheng. Source CANN's set_env.sh." >&2
        exit 2
    fi
done

"$python" -m uv --version >/dev/null 2>&1 || "$python" -m pip install uv
for step; do
    echo "== $step"
    "step_$step"
done
