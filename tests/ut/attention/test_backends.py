"""Both backends against plain attention: eagerly, and in one graph that outlives its batches."""

import itertools

import pytest
import torch
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_ascend.attention.selector import DENSE_BACKENDS
from vllm_ascend.graph.acl_graph import AclGraph, capture

HEADS, KV_HEADS, SIZE, REQUESTS, ROWS = 4, 2, 64, 8, 32
BATCHES = {  # Query and KV lengths.
    "full": [(4, 10 + 30 * i) for i in range(8)],
    "three": [(4, 200), (4, 4), (4, 129)],
    "one": [(4, 128)],
    "full, with spare rows": [(1 + i % 3, 20 + i) for i in range(8)],
    "prefill": [(25, 25), (3, 140)],
}


def plain_attention(query, key, value, causal, window):
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    visible = (ahead.abs() < (window or len(key))) & ((ahead <= 0) | (not causal))
    heads_first = (t.float().transpose(0, 1) for t in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, visible, enable_gqa=True
    ).transpose(0, 1)


class Layer:
    """One attention layer with the fixed buffers that vLLM's runner would give it."""

    def __init__(self, config, backend, causal, window):
        self.causal, self.window = causal, window
        self.impl = backend.get_impl_cls()(
            HEADS, SIZE, SIZE**-0.5, KV_HEADS, None, window, kv_cache_layout=KVCacheLayout.LHBNC
        )
        config.compilation_config.static_forward_context["layer"] = self
        spec = AttentionSpec(
            block_size=128, num_kv_heads=KV_HEADS, head_size=SIZE, dtype=torch.bfloat16
        )
        self.builder = backend.get_builder_cls()(spec, ["layer"], config, torch.device("npu"))
        with torch.device("npu"):
            self.cache = torch.zeros(2, 17, 128, KV_HEADS * SIZE).bfloat16().transpose(0, 1)
            self.query = torch.zeros(ROWS, HEADS, SIZE).bfloat16()
            self.output = torch.empty_like(self.query)
            self.starts = torch.zeros(REQUESTS + 1, dtype=torch.int32)
            self.kv_lens = torch.zeros(REQUESTS, dtype=torch.int32)
            self.table = torch.zeros(REQUESTS, 2, dtype=torch.int32)

    def load(self, batch, longest=ROWS):
        """Writes a batch as vLLM pads it for a graph. Returns its metadata and the right answer."""
        self.cache[1:] = torch.nan
        self.query.copy_(torch.randn(self.query.shape))
        self.table.zero_()
        starts = [0, *itertools.accumulate(rows for rows, _ in batch)]
        expected = []
        for index, (rows, length) in enumerate(batch):
            blocks = torch.tensor([16 - index, 1 + index])
            self.table[index] = blocks.to("npu")
            key, value = torch.randn(2, length, KV_HEADS, SIZE).bfloat16()
            slots = blocks[torch.arange(length) // 128] * 128 + torch.arange(length) % 128
            self.impl.do_kv_cache_update(
                self, key.to("npu"), value.to("npu"), self.cache, slots.to("npu")
            )
            query = self.query[starts[index] :][:rows].cpu()
            expected.append(plain_attention(query, key, value, self.causal, self.window))
        padded = torch.tensor(starts + starts[-1:] * (REQUESTS - len(batch)), dtype=torch.int32)
        self.starts.copy_(padded)
        self.kv_lens[: len(batch)].copy_(torch.tensor([length for _, length in batch]))
        common = CommonAttentionMetadata(
            query_start_loc=self.starts,
            query_start_loc_cpu=padded,
            seq_lens=self.kv_lens,  # Padded requests keep stale lengths.
            num_reqs=REQUESTS,
            num_actual_tokens=ROWS,
            max_query_len=longest,
            max_seq_len=256,
            block_table_tensor=self.table,
            slot_mapping=None,
            causal=self.causal,
        )
        return common, torch.cat(expected)

    def forward(self, metadata):
        self.impl.forward(self, self.query, None, None, self.cache, metadata, self.output)

    def check(self, expected, name):
        output = self.output.float().cpu()
        torch.testing.assert_close(
            output[: len(expected)], expected, atol=0.02, rtol=0.02, msg=name
        )
        assert output.isfinite().all(), name
        self.output.fill_(torch.nan)


@pytest.fixture(scope="module")
def config(configure, target):
    return configure(target, max_num_seqs=REQUESTS, compilation_config={"cudagraph_mode": "FULL"})


@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("name", DENSE_BACKENDS)
def test_padded_batches(config, name, causal, window):
    if name == "FLASH_ATTN":
        pytest.importorskip("flash_attn_npu_3")
    layer = Layer(config, resolve_obj_by_qualname(DENSE_BACKENDS[name]), causal, window)
    metadata = layer.builder.build_for_cudagraph_capture(layer.load(BATCHES["full"])[0])
    graph = AclGraph()
    with capture(graph):
        layer.forward(metadata)
    for label in [*BATCHES, "full"]:
        common, expected = layer.load(BATCHES[label])
        metadata = layer.builder.build(0, common)
        graph.replay()
        layer.check(expected, f"{label}, replayed")
        layer.forward(metadata)
        layer.check(expected, f"{label}, eager")


@pytest.mark.software_npu
@pytest.mark.parametrize("window", [None, 16])
def test_one_row_decodes_drop_the_mask_unless_they_need_it(config, window, monkeypatch):
    from vllm_ascend.sim.ops import registry

    masked = []
    record = lambda name, args, kwargs, results: masked.append("atten_mask" in kwargs)  # noqa: E731
    layer = Layer(config, resolve_obj_by_qualname(DENSE_BACKENDS["CUSTOM"]), True, window)
    common, expected = layer.load([(1, 200), (1, 1), (1, 129)], longest=1)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "save_call", record)
        layer.forward(layer.builder.build(0, common))
    layer.check(expected, "eager")
    assert masked == [window is not None]

    # A graph keyed by rows may be captured on such a batch, and then replays any other.
    with capture(graph := AclGraph()):
        layer.forward(layer.builder.build_for_cudagraph_capture(common))
    common, expected = layer.load(BATCHES["prefill"])
    layer.builder.build(0, common)
    graph.replay()
    layer.check(expected, "replayed")
