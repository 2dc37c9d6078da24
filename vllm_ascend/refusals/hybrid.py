"""What Ascend's kernels for gated delta layers do not compute."""

from collections.abc import Iterator

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from vllm_ascend.attention.recurrent.layer import AscendGatedDeltaNet
from vllm_ascend.kernels.recurrent.convolution import TAPS

HEAD_SIZES = [(size, size) for size in (16, 32, 64, 128)]


def features(layer: AscendGatedDeltaNet) -> Iterator[str]:
    sizes = layer.head_k_dim, layer.head_v_dim
    found = {
        "gated delta nets": True,
        f"delta heads of {sizes[0]} by {sizes[1]}": sizes not in HEAD_SIZES,
        f"a convolution of width {layer.conv_kernel_size}": layer.conv_kernel_size != TAPS,
        f"{layer.activation} after a convolution": layer.activation not in ("silu", "swish"),
        "linear_allow_neg_eigval": layer.beta_scale != 1,
        "VLLM_SSM_CONV_STATE_LAYOUT=DS": is_conv_state_dim_first(),
    }
    return (feature for feature, used in found.items() if used)
