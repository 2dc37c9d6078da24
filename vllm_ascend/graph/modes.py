"""What a graph mode means for the batches that its graphs replay."""

from vllm.config import CUDAGraphMode, VllmConfig


def has_row_keyed_graphs(config: VllmConfig) -> bool:
    """Whether some whole graph replays any batch that has few enough rows."""
    if config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL:
        return True
    spec = config.speculative_config
    return spec is not None and spec.enable_adaptive_verification
