"""The sizes of one rank's real target and draft, built without their weights."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import get_dtype_size
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend.attention.kinds import our_part_of
from vllm_ascend.deployment.memory.balancer import BalancerMemory, balancer_memory
from vllm_ascend.deployment.memory.meta import META, on_meta
from vllm_ascend.deployment.plan.stages import Stage
from vllm_ascend.deployment.refusals.parallel import check_hidden_states
from vllm_ascend.errors import sentence_of
from vllm_ascend.lora.targets import targets_of
from vllm_ascend.ops.moe.exchange import Exchange, choose_exchange
from vllm_ascend.ops.moe.experts import AscendMoEMethodBase
from vllm_ascend.quantization import rotation


class Unbuildable(Exception):
    """A model's constructor failed, which may be the fault of the meta device."""

    @property
    def needs_values(self) -> bool:
        return isinstance(self.__cause__, RuntimeError) and "meta" in str(self.__cause__).lower()


@dataclass(frozen=True)
class Skeleton:
    """Sizes are in bytes."""

    config: VllmConfig  # The copy that it was built from.
    stage: Stage
    weights: int
    draft: int
    routed_experts: int  # The part of those two that expert parallelism shares out.
    adapters: int  # The part of the weights that is slots for LoRA.
    draft_buffers: int
    balancer: BalancerMemory
    cache_layers: dict[str, KVCacheLayerConfig]
    row_width: int  # Values that the widest layer but experts holds at once, for each token.
    piece_row_width: int  # The same within a piecewise graph.
    exchange: Exchange
    workspace: int  # What a layer's operator takes on top of those, however few the tokens.
    expert_workspace: int  # The same for routed experts alone, which graphs capture too.
    output_width: int  # Values that the target returns for each token.
    received: int  # What a pipeline stage gets for each token, besides the states for a draft.


def build(config: VllmConfig, stage: Stage, tensor_parallel_size: int | None = None) -> Skeleton:
    """The worker's patches must have been applied. With them, a model is refused by its layers."""
    try:
        with on_meta(config, tensor_parallel_size, stage.number) as copy:
            return _build(copy, stage)
    except ValueError:
        raise
    except Exception as error:
        raise Unbuildable(f"vLLM cannot build this model: {sentence_of(error)}") from error


def _build(config: VllmConfig, stage: Stage) -> Skeleton:
    spec = config.speculative_config
    target = get_model(vllm_config=config)
    counted: dict[int, torch.UntypedStorage] = {}
    weights = _bytes(target.modules(), counted)
    adapters, adapter_width = _adapters(config, target)
    draft = draft_buffers = 0
    models = [target]
    layers = list(target.modules())
    num_outputs = 1
    if spec is not None and spec.uses_aux_hidden_states:
        check_hidden_states(target, config)
        set_eagle3_aux_hidden_state_layers(target, spec)
        num_outputs += max(len(getattr(layer, "aux_hidden_state_layers", ())) for layer in layers)
    if spec is not None and spec.uses_target_hidden_states and stage.is_last:
        # Only proposing needs the states of the requests.
        proposer = init_speculator(config, META, None)  # type: ignore[arg-type]
        assert isinstance(proposer, DraftModelSpeculator)
        draft_buffers = _bytes([proposer], counted)
        with single_pp_stage():
            DraftModelSpeculator.load_model(proposer, target)  # Ours goes on to read values.
        parts = [*proposer.model.modules(), *_own_vocabularies(proposer.model, target)]
        draft = _bytes([proposer, *parts], counted)
        if proposer.draft_logits is not None:
            draft += _bytes([proposer.draft_logits], counted)
        if (ids := proposer.model.draft_id_to_target_id) is not None:
            # These are ReducedVocabulary's two tables.
            draft += (len(ids) + proposer.vocab_size) * ids.itemsize
        draft += rotation.extra_bytes(spec)
        models.append(proposer.model)
        layers += parts
    current_platform.update_block_size_for_backend(config)
    return Skeleton(
        config=config,
        stage=stage,
        weights=weights + adapters,
        draft=draft,
        routed_experts=_bytes((m for m in layers if isinstance(m, RoutedExperts)), counted={}),
        adapters=adapters,
        draft_buffers=draft_buffers,
        balancer=balancer_memory(models, config.parallel_config.eplb_config),
        cache_layers=get_kv_cache_layer_configs(config),
        row_width=max(map(_row_width, layers)) + adapter_width,
        piece_row_width=max(map(_piece_row_width, layers)) + adapter_width,
        exchange=choose_exchange(config, layers),
        workspace=max(map(_workspace, layers)),
        expert_workspace=max(map(_expert_workspace, layers)),
        output_width=num_outputs * config.model_config.get_hidden_size(),
        received=_received_bytes(target, config) if stage.number > 0 else 0,
    )


def _received_bytes(target: torch.nn.Module, config: VllmConfig) -> int:
    one_token = target.make_empty_intermediate_tensors(1, config.model_config.dtype, META)
    return sum(tensor.nbytes for tensor in one_token.tensors.values())


def _adapters(config: VllmConfig, model: torch.nn.Module) -> tuple[int, int]:
    """The bytes of all slots, and the most values that they hold for each row of a step."""
    lora = config.lora_config
    if lora is None:
        return 0, 0
    targets = targets_of(model, lora).values()
    slot_bytes = sum(it.slot_values for it in targets) * get_dtype_size(config.model_config.dtype)
    return lora.max_loras * slot_bytes, lora.max_loras * max((it.rank for it in targets), default=0)


def _own_vocabularies(draft: torch.nn.Module, target: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Only a checkpoint shows whether a head or embedding of the target's shape is its own."""
    shapes = {m.weight.shape for m in target.modules() if isinstance(m, VocabParallelEmbedding)}
    for _, part in draft.built_parts:
        if isinstance(part, VocabParallelEmbedding) and part.weight.shape not in shapes:
            yield part


def _bytes(owners: Iterable[object], counted: dict[int, torch.UntypedStorage]) -> int:
    """The size of the owners' tensors that are not yet in `counted`, to which it adds them."""
    total = 0
    for owner in owners:
        held = list(vars(owner).values())
        if isinstance(owner, torch.nn.Module):
            held += [*owner._parameters.values(), *owner._buffers.values()]
        for tensor in held:
            if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
                storage = tensor.untyped_storage()  # Meta storages all have the address 0.
                if storage._cdata not in counted:
                    total += storage.nbytes()
                    counted[storage._cdata] = storage
    return total


def _row_width(layer: torch.nn.Module) -> int:
    """The most 16-bit values that a layer holds at once for each row of a step."""
    if isinstance(layer, LinearBase):
        # A projection holds its output, and SwiGLU's result is half as wide.
        return sum(layer.output_partition_sizes) * 3 // 2
    if (ours := our_part_of(layer)) is not None:
        return ours.row_width()
    return 0


def _piece_row_width(layer: torch.nn.Module) -> int:
    ours = our_part_of(layer)
    return _row_width(layer) if ours is None else ours.piece_row_width()


def _workspace(layer: torch.nn.Module) -> int:
    ours = our_part_of(layer)
    return _expert_workspace(layer) if ours is None else ours.workspace_bytes()


def _expert_workspace(layer: torch.nn.Module) -> int:
    method = getattr(layer, "quant_method", None)
    if isinstance(layer, RoutedExperts) and isinstance(method, AscendMoEMethodBase):
        return method.workspace_bytes(layer)
    return 0
