"""How rows will travel between ranks, and what that takes. `plan` and the workers both ask here."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.utils.math_utils import cdiv, round_up
from vllm.utils.mem_constants import GiB_bytes

from vllm_ascend.device import mc2, runtime
from vllm_ascend.device.mc2 import Mc2Shape
from vllm_ascend.distributed import groups
from vllm_ascend.distributed.mc2 import Mc2Group, new_group
from vllm_ascend.ops.moe.dispatch import Mc2Dispatcher
from vllm_ascend.ops.moe.experts import AscendMoEMethodBase, Links
from vllm_ascend.ops.moe.routing import Routes

# Steps with a prompt use MC2 too, as far as a buffer of this size goes. Decodes get what they need.
PROMPT_BUFFER_MIB = 512
# Each slice of a gathered step reads the experts' weights again, so it should not be smaller.
MIN_SLICE_ROWS = 4096
# A slice has room for every copy of its rows, though few are for this rank's experts. At this size
# the copies already take more than most layers' weights, so larger slices would gain little.
MAX_SLICE_BYTES = 2 * GiB_bytes


@dataclass(frozen=True)
class LayerSizes:
    shape: Mc2Shape
    expert_width: int  # The 16-bit values that `compute` holds for each of its rows.
    takes_int8_rows: bool
    is_sequence_parallel: bool

    @classmethod
    def of(cls, layer: RoutedExperts) -> "LayerSizes":
        moe = layer.moe_config
        method = _method_of(layer)
        return cls(
            shape=Mc2Shape(moe.ep_size, layer.global_num_experts, layer.top_k, layer.hidden_size),
            expert_width=method.expert_width(layer),
            takes_int8_rows=method.takes_int8_rows,
            is_sequence_parallel=moe.sp_size > 1,
        )

    @property
    def gathered_width(self) -> int:
        """The 16-bit values held for a gathered row: the row itself, and each expert's copy.

        The result comes once the first copies are freed.
        """
        return self.shape.top_k * self.expert_width + self.shape.hidden_size


@dataclass(frozen=True)
class Exchange:
    """Its methods take the tokens of a step, which every replica is taken to have."""

    layers: frozenset[LayerSizes]
    dp_size: int
    tp_size: int
    slice_rows: int  # The most gathered rows that the experts are given at once.
    mc2_rows: int = 0  # The most that a rank sends by MC2.
    buffer_mib: int = 0  # The size of MC2's communicator.
    obstacle: str | None = None  # Why no step uses MC2.

    @property
    def mc2_tokens(self) -> int:
        return self.mc2_rows * self.tp_size

    def values_held(self, num_tokens: int) -> int:
        """The most 16-bit values that a layer holds at once."""
        return max((self._values_held(layer, num_tokens) for layer in self.layers), default=0)

    def _values_held(self, layer: LayerSizes, num_tokens: int) -> int:
        shape = layer.shape
        if num_tokens <= self.mc2_tokens:
            rows = cdiv(num_tokens, self.tp_size)
            # Each received row has 128 int32 for the way back.
            received = shape.received_rows(rows) * (layer.expert_width + 256)
            return received + rows * shape.hidden_size
        rows = self.dp_size * num_tokens
        earlier_slices = num_tokens * shape.hidden_size if rows > self.slice_rows else 0
        return min(rows, self.slice_rows) * layer.gathered_width + earlier_slices

    def bytes_sent(self, num_tokens: int) -> int:
        """What a rank sends to the others in one layer, both ways, if routing is even."""
        return max((self._bytes_sent(layer, num_tokens) for layer in self.layers), default=0)

    def _bytes_sent(self, layer: LayerSizes, num_tokens: int) -> int:
        shape = layer.shape
        wide_row = 2 * shape.hidden_size
        share = cdiv(num_tokens, self.tp_size)
        if num_tokens <= self.mc2_tokens:
            outward = shape.hidden_size + 4 if layer.takes_int8_rows else wide_row
            copies = share * shape.top_k
            return copies * (outward + wide_row) * (shape.ranks - 1) // shape.ranks
        if layer.is_sequence_parallel:
            copies = share * (self.dp_size * self.tp_size - 1)
        else:
            copies = num_tokens * (self.dp_size - 1)
        return copies * (2 * wide_row + 8 * shape.top_k)


def largest_decode(config: VllmConfig) -> int:
    """The tokens of a replica's largest step without a prompt."""
    scheduler = config.scheduler_config
    num_reqs = scheduler.max_num_active_seqs or scheduler.max_num_seqs
    return min(num_reqs * config.uniform_decode_query_len, scheduler.max_num_batched_tokens)


def choose_exchange(config: VllmConfig, modules: Iterable[torch.nn.Module]) -> Exchange:
    """`modules` are those of the target and the draft, which share MC2's communicator."""
    layers = _experts_among(modules)
    parallel = config.parallel_config
    tp_size = parallel.tensor_parallel_size
    dp_size = parallel.data_parallel_size if layers else 1
    sizes = frozenset(map(LayerSizes.of, layers))
    slice_rows = 2 * round_up(config.scheduler_config.max_num_batched_tokens, tp_size)
    if dp_size > 1:  # One replica gathers nothing, and so has no slices.
        row_bytes = 2 * max(layer.gathered_width for layer in sizes)
        slice_rows = min(slice_rows, MAX_SLICE_BYTES // row_bytes)
    exchange = Exchange(
        layers=sizes,
        dp_size=dp_size,
        tp_size=tp_size,
        slice_rows=max(slice_rows, MIN_SLICE_ROWS),
    )
    if obstacle := _obstacle(config, layers):
        exchange = replace(exchange, obstacle=obstacle)
    else:
        exchange = _with_mc2(exchange, config)
    # vLLM profiles only the largest step, in which every rank has an equal part of a slice.
    return replace(exchange, slice_rows=round_up(exchange.slice_rows, dp_size * tp_size))


def _obstacle(config: VllmConfig, layers: list[RoutedExperts]) -> str | None:
    if not layers or not groups.may_use_mc2(config):
        return "MC2 needs --enable-expert-parallel and several data-parallel ranks"
    if runtime.mc2_is_disabled():
        return "VLLM_ASCEND_DISABLE_MC2 is set"
    limits = mc2.limits_of(runtime.current_chip())
    for layer in layers:
        if layer.expert_placement_strategy != "linear":
            return "MC2 needs --expert-placement-strategy linear"
        if obstacle := limits.obstacle(LayerSizes.of(layer).shape):
            return obstacle
    return None


def _with_mc2(exchange: Exchange, config: VllmConfig) -> Exchange:
    limits = mc2.limits_of(runtime.current_chip())
    shapes = {layer.shape for layer in exchange.layers}

    def rows_of(num_tokens: int) -> int:
        return min(cdiv(num_tokens, exchange.tp_size), limits.max_rows)

    def needed_mib(rows: int) -> int:
        return max(limits.buffer_mib(shape, rows) for shape in shapes)

    for_decodes = needed_mib(rows_of(largest_decode(config)))
    max_rows = rows_of(config.scheduler_config.max_num_batched_tokens)
    given_mib = runtime.given_hccl_buffer_mib()
    # More than the longest step needs would lie unused.
    useful_mib = max(needed_mib(max_rows), runtime.DEFAULT_HCCL_BUFFER_MIB)
    for_prompts = min(useful_mib, PROMPT_BUFFER_MIB if given_mib is None else given_mib)
    buffer_mib = max(for_decodes, for_prompts)
    mc2_rows = bisect.bisect_right(range(1, max_rows + 1), buffer_mib, key=needed_mib)
    # A slice holds as many copies as MC2 may bring, so that vLLM's profile covers both.
    like_mc2 = max(cdiv(shape.received_rows(mc2_rows), shape.top_k) for shape in shapes)
    slice_rows = max(exchange.slice_rows, like_mc2)
    return replace(exchange, mc2_rows=mc2_rows, buffer_mib=buffer_mib, slice_rows=slice_rows)


def connect_experts(config: VllmConfig, models: Iterable[torch.nn.Module]) -> None:
    """Every rank must call it. Only the built layers show which groups they use."""
    layers = _experts_among(module for model in models for module in model.modules())
    exchange = choose_exchange(config, layers)
    for group in dict.fromkeys(groups.dispatch_group(layer.moe_config) for layer in layers):
        groups.connect(group)
    mc2_group = None
    if config.model_config.is_moe and exchange.dp_size > 1:
        exchange = _the_most_modest(exchange)
    if groups.may_use_mc2(config):  # A pipeline stage without experts must take part in this too.
        ep_group = get_ep_group()
        device_group = new_group(ep_group.group_ranks, exchange.buffer_mib)
        if exchange.mc2_rows:
            ep_group.barrier()  # See distributed/groups.py.
            mc2_group = Mc2Group.of(device_group)
            _send_one_row(mc2_group, LayerSizes.of(layers[0]).shape, config.model_config.dtype)
    for layer in layers:
        _method_of(layer).links = Links(exchange.slice_rows, exchange.mc2_rows, mc2_group)


def _the_most_modest(exchange: Exchange) -> Exchange:
    """Each machine chose by its own variables, and ranks that took different paths would hang."""
    group = get_ep_group()
    choices = [exchange] * group.world_size
    dist.all_gather_object(choices, exchange, group=group.cpu_group)
    return min(choices, key=lambda choice: (choice.buffer_mib, choice.mc2_rows, choice.slice_rows))


def _send_one_row(group: Mc2Group, shape: Mc2Shape, dtype: torch.dtype) -> None:
    """The first call opens the links and takes the buffers, which vLLM's profile must count."""
    is_active = torch.ones(1, dtype=torch.bool, device="npu")
    dispatcher = Mc2Dispatcher(group, shape.experts, is_active, ~is_active)
    topk_ids = torch.arange(shape.top_k, dtype=torch.int32, device="npu")[None]
    routes = Routes(torch.ones(1, shape.top_k, device="npu"), topk_ids, None)
    x = torch.ones(1, shape.hidden_size, dtype=dtype, device="npu")
    rows, _, group_list, handle = dispatcher.dispatch(x, routes, quantize=False)
    dispatcher.combine(rows, routes, group_list, handle)


def _experts_among(modules: Iterable[torch.nn.Module]) -> list[RoutedExperts]:
    return [module for module in modules if isinstance(module, RoutedExperts)]


def _method_of(layer: RoutedExperts) -> AscendMoEMethodBase:
    assert isinstance(layer.quant_method, AscendMoEMethodBase)
    return layer.quant_method
