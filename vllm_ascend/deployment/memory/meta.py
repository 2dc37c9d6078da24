"""Lets vLLM build one rank's models on the meta device, with no weights, card or peers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

META = torch.device("meta")
LOAD_FORMAT = "ascend_meta"


def _empty_product(layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty(len(x), sum(layer.output_partition_sizes))


@register_model_loader(LOAD_FORMAT)
class MetaLoader(BaseModelLoader):
    @override
    def download_model(self, model_config: ModelConfig) -> None:
        pass

    @override
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        pass

    @override
    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        with set_default_torch_dtype(model_config.dtype), META:
            model = self.create_model(vllm_config, model_config, prefix)
            for layer in model.modules():
                # vLLM dequantises this one by running it, and an operator may have no meta kernel.
                if getattr(layer, "is_mla_kv_b_proj", False):
                    layer.quant_method.apply = _empty_product
            process_weights_after_loading(model, model_config, META)
        # vLLM swaps these for the target's unless the checkpoint has its own, and they cannot
        # be the target's if their shapes differ. A tuple keeps them out of the module tree.
        model.built_parts = tuple(model.named_modules())
        return model


class Member(parallel_state.GroupCoordinator):
    """A group as one member sees it. The first holds the largest share. It cannot communicate."""

    def __init__(self, size: int, rank: int = 0) -> None:
        self.rank = self.local_rank = self.rank_in_group = self.device_index = rank
        self.world_size = size
        self.ranks = list(range(size))
        self.cpu_group = self.device_group = torch.distributed.ProcessGroup(rank, size)
        self.device = META
        self.device_communicator = None


@contextmanager
def on_meta(
    config: VllmConfig, tensor_parallel_size: int | None = None, stage: int | None = None
) -> Iterator[VllmConfig]:
    """Yields a copy of the configuration to build with, and leaves no trace in vLLM.

    Without `stage`, the layers of all pipeline stages are built together.
    """
    config = copy.deepcopy(config)
    parallel = config.parallel_config
    parallel.tensor_parallel_size = tensor_parallel_size or parallel.tensor_parallel_size
    if stage is None:
        parallel.pipeline_parallel_size = 1
    config.device_config.device = META
    config.load_config = LoadConfig(load_format=LOAD_FORMAT)
    # Every backend of a kind keeps the same cache, and the default one needs no card.
    config.attention_config.backend = None
    if config.speculative_config is not None:
        config.speculative_config.attention_backend = None
        config.speculative_config.draft_load_config = None
        # A hybrid's blocks are sized by the draft's share of heads too.
        if draft_parallel := config.speculative_config.draft_parallel_config:
            draft_parallel.tensor_parallel_size = parallel.tensor_parallel_size

    tp_size = parallel.tensor_parallel_size
    dp_size = parallel.data_parallel_size if config.model_config.is_moe else 1
    members = {
        "_WORLD": Member(tp_size * dp_size),
        "_EP": Member(tp_size * dp_size),
        "_TP": Member(tp_size),
        "_ETP": Member(tp_size),
        "_DP": Member(dp_size),
        "_PP": Member(parallel.pipeline_parallel_size, rank=stage or 0),
        "_PP_SINGLE_STAGE": Member(1),
        "_DCP": Member(1),
        "_PCP": Member(1),
    }
    real_groups = {name: getattr(parallel_state, name) for name in members}
    # vLLM shares rotary embeddings between models, and a real model must get none of these.
    real_ropes = rotary_embedding._ROPE_DICT
    rotary_embedding._ROPE_DICT = {}
    vars(parallel_state).update(members)
    try:
        with set_current_vllm_config(config):
            yield config
    finally:
        vars(parallel_state).update(real_groups)
        rotary_embedding._ROPE_DICT = real_ropes
