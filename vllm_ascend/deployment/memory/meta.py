"""Lets vLLM build one rank's models on the meta device, with no weights, card or peers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from typing_extensions import override
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

META = torch.device("meta")
LOAD_FORMAT = "ascend_meta"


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
            process_weights_after_loading(model, model_config, META)
        # vLLM swaps these for the target's unless the checkpoint has its own, and they cannot
        # be the target's if their shapes differ. A tuple keeps them out of the module tree.
        model.built_parts = tuple(model.named_modules())
        return model


class Member(parallel_state.GroupCoordinator):
    """A group as one member sees it. The first holds the largest share. It cannot communicate."""

    def __init__(self, size: int, rank: int = 0) -> None:
        self.rank = self.local_rank = self.rank_in_group = self.device_index = rank
        self.world_size, self.ranks = size, list(range(size))
        self.cpu_group = self.device_group = torch.distributed.ProcessGroup(rank, size)
        self.device, self.device_communicator = META, None


@contextmanager
def on_meta(
    config: VllmConfig, tensor_parallel_size: int | None = None, stage: int | None = None
) -> Iterator[VllmConfig]:
    """Yields a copy of the configuration to build with, and leaves no trace in vLLM.

    Without `stage`, the layers of all pipeline stages are built together.
    """
    config = copy.deepcopy(config)
    parallel, spec = config.parallel_config, config.speculative_config
    tp = parallel.tensor_parallel_size = tensor_parallel_size or parallel.tensor_parallel_size
    dp = parallel.data_parallel_size if config.model_config.is_moe else 1
    if stage is None:
        parallel.pipeline_parallel_size = 1
    config.device_config.device = META
    config.load_config = LoadConfig(load_format=LOAD_FORMAT)
    config.attention_config.backend = None  # Both keep the same cache, and FLASH_ATTN needs a card.
    if spec is not None:
        spec.attention_backend = spec.draft_load_config = None

    sizes = {"_WORLD": tp * dp, "_EP": tp * dp, "_TP": tp, "_ETP": tp, "_DP": dp}
    sizes |= {"_PP_SINGLE_STAGE": 1, "_DCP": 1, "_PCP": 1}
    members = {name: Member(size) for name, size in sizes.items()}
    members["_PP"] = Member(parallel.pipeline_parallel_size, stage or 0)
    groups = {name: getattr(parallel_state, name) for name in members}
    tables, rotary_embedding._ROPE_DICT = rotary_embedding._ROPE_DICT, {}
    vars(parallel_state).update(members)
    try:
        with set_current_vllm_config(config):
            yield config
    finally:
        vars(parallel_state).update(groups)
        rotary_embedding._ROPE_DICT = tables
