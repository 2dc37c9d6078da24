#!/bin/sh
# triton-ascend's compiler: see launcher_cxx20.py. The last -std wins.
# shellcheck disable=SC2086  # As in make, CC may hold a command with its options.
exec ${_VLLM_ASCEND_CC:?} "$@" -std=c++20
