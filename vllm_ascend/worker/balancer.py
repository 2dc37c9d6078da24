"""Joins our experts to vLLM's balancer, which decides when they move, and moves them."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.distributed import get_ep_group, get_tp_group
from vllm.distributed.eplb.eplb_state import EplbModelState, EplbState
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models.interfaces import MixtureOfExperts
from vllm.v1.worker.gpu.eplb_utils import EPLBController, eplb_draft_model_name

from vllm_ascend.distributed.balance_policy import SparingPolicy
from vllm_ascend.distributed.groups import dispatch_group
from vllm_ascend.ops.moe.balance import LayerBalancer, ReplicaChoices
from vllm_ascend.ops.moe.balance_weights import expert_tensors, like_layers, movable
from vllm_ascend.ops.moe.experts import AscendMoEMethodBase


class BalancedLayers:
    """Stands for a model before the balancer, as vLLM's `MixtureOfExperts`.

    Some models lack that interface, and others count the layers of all pipeline stages.
    """

    # vLLM would keep each routing group on one node, and so leave the nodes as uneven as the
    # groups are.
    num_expert_groups = 1

    def __init__(self, layers: list[MoERunner]) -> None:
        moe = layers[0].moe_config
        self.moe_layers = layers
        self.num_moe_layers = len(layers)
        self.num_routed_experts = self.num_logical_experts = moe.num_logical_experts
        self.num_physical_experts = moe.num_experts
        self.num_local_physical_experts = moe.num_local_experts
        self.num_redundant_experts = moe.num_experts - moe.num_logical_experts
        self.expert_weights = [
            [movable(tensor) for tensor in expert_tensors(layer.routed_experts)] for layer in layers
        ]
        self.balancers: list[LayerBalancer] = []

    def set_eplb_state(
        self,
        expert_load_view: Tensor,
        logical_to_physical_map: Tensor,
        logical_replica_count: Tensor,
    ) -> None:
        moe = self.moe_layers[0].moe_config
        choices = ReplicaChoices(moe, expert_load_view.device)
        for layer, load in zip(self.moe_layers, expert_load_view, strict=True):
            method = layer.routed_experts.quant_method
            assert isinstance(method, AscendMoEMethodBase)
            method.balancer = LayerBalancer(choices, load.chunk(moe.ep_size)[moe.ep_rank])
            self.balancers.append(method.balancer)


class AscendEplbModelState(EplbModelState):
    """The layers' tables follow vLLM's maps."""

    @property
    def layers(self) -> BalancedLayers:
        return cast(BalancedLayers, self.model)

    def place(self, physical_to_logical_map: Tensor) -> None:
        for balancer, placement in zip(self.layers.balancers, physical_to_logical_map, strict=True):
            balancer.place(placement)

    @override
    def _commit_eplb_maps(self, new_physical_to_logical_map: Tensor) -> None:
        super()._commit_eplb_maps(new_physical_to_logical_map)
        self.place(new_physical_to_logical_map)

    @override
    def _commit_eplb_maps_for_layer(self, new_physical_to_logical_map: Tensor, layer: int) -> None:
        super()._commit_eplb_maps_for_layer(new_physical_to_logical_map, layer)
        self.layers.balancers[layer].place(new_physical_to_logical_map)


class AscendEplbState(EplbState):
    model_state_cls = AscendEplbModelState

    @override
    def create_policy(self) -> SparingPolicy:
        return SparingPolicy()

    def add_layers(self, layers: list[MoERunner], model_config: ModelConfig, name: str) -> None:
        self.add_model(cast(MixtureOfExperts, BalancedLayers(layers)), model_config, name)
        # vLLM files it under the configuration, which a model's unlike layers have in common.
        _, added = self.model_states.popitem()
        self.model_states[f"{len(self.model_states)}: {name}"] = added
        assert isinstance(added, AscendEplbModelState)
        added.place(added.physical_to_logical_map.cpu())

    def forget_uncollected_load(self) -> None:
        for model_state in self.model_states.values():
            model_state.expert_load_pass.zero_()

    @override
    def _update_layer_should_record(self, log_stats: bool = False) -> None:
        """Our layers always count, which spares each of them an operator."""
        is_recording = self._should_record_current_step(log_stats)
        if is_recording and not self._should_record_value:
            self.forget_uncollected_load()
        self._should_record_value = is_recording

    @override
    def _allreduce_list(self, tensor_list: list[Tensor]) -> list[Tensor]:
        """It takes the groups that a step uses, since another would cost HCCL's buffers."""
        first_model, *_ = self.model_states.values()
        group = dispatch_group(first_model.model.moe_layers[0].moe_config)
        sums = [group.all_reduce(tensor) for tensor in tensor_list]
        if group.world_size < get_ep_group().world_size:
            sums = [get_tp_group().all_reduce(tensor) for tensor in sums]
        return sums


class AscendEplbController(EPLBController):
    state: AscendEplbState | None

    @override
    def prepare_load(self) -> None:
        super().prepare_load()
        if self.state is not None:
            self.state = AscendEplbState(self.parallel_config, self.device)

    @override
    def maybe_register_model(self, model: torch.nn.Module, model_config: ModelConfig) -> bool:
        return self._register(model, model_config, model_config.model)

    @override
    def maybe_register_speculator(
        self,
        speculator: object,
        speculative_config: SpeculativeConfig | None,
        load_dummy_weights: bool,
    ) -> bool:
        draft = getattr(speculator, "model", None)
        if draft is None or speculative_config is None:
            return False
        draft_config = speculative_config.draft_model_config
        return self._register(draft, draft_config, eplb_draft_model_name(draft_config))

    def _register(self, model: torch.nn.Module, model_config: ModelConfig, name: str) -> bool:
        if self.state is None:
            return False
        groups = like_layers(model)
        for layers in groups:
            self.state.add_layers(layers, model_config, name)
            self._has_registered_models = True
        return bool(groups)

    @override
    def prepare_forward(self, *args: object, **kwargs: object) -> None:
        """Only vLLM's own kernel needs to be told how many rows are real."""

    @override
    def step(self, is_dummy: bool = False, is_profile: bool = False) -> None:
        """An idle rank's experts still serve the other ranks, so its dummy steps count."""
        super().step(is_dummy=is_profile, is_profile=is_profile)

    @contextmanager
    @override
    def suppress(self) -> Generator[None]:
        with super().suppress():
            yield
        if self.state is not None:
            self.state.forget_uncollected_load()
