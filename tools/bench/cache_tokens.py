"""The tokens that GLM-5.2's KV cache holds in int8 and in bf16, by `plan` and in an engine."""

import argparse
import json
import tempfile
from pathlib import Path

from tools.bench import models
from tools.bench.processes import in_own_process

LEAST_RATIO = 1.6
# GLM-5.2 has these, and otherwise GLM-5's sizes, which are transformers' defaults.
GLM_5_2 = dict(
    model_type="glm_moe_dsa",
    architectures=["GlmMoeDsaForCausalLM"],
    num_hidden_layers=78,
    num_nextn_predict_layers=1,
    index_topk_freq=4,
    index_skip_topk_offset=3,
    dtype="bfloat16",
)
MTP = dict(method="mtp", num_speculative_tokens=2)
FLAGS = "-tp 8 -dp 8 --enable-expert-parallel --max-model-len 32768 --max-num-seqs 64"
CARD_GIB = 64
ENGINE_CACHE_BYTES = 1 << 30


def _planned(cache_dtype: str) -> int:
    from vllm_ascend.cli import serve_arguments
    from vllm_ascend.cli.plan.facts import facts_of

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(GLM_5_2))
        flags = [*FLAGS.split(), "--skip-tokenizer-init", "--kv-cache-dtype", cache_dtype]
        flags += ["--speculative-config", json.dumps(MTP)]
        arguments, config = serve_arguments.read([folder, *flags])
        return facts_of(arguments, config, CARD_GIB)["memory"]["kv_cache_tokens"]


def _in_an_engine(cache_dtype: str) -> int:
    """Its layers and their caches are the model's, but its weights are thin."""
    from vllm import LLM

    with tempfile.TemporaryDirectory() as folder:
        options = models.engine_options(
            Path(folder), "sparse", "mtp", GLM_5_2["num_hidden_layers"], 1024, **GLM_5_2
        )
        options.update(max_num_seqs=1, max_num_batched_tokens=16, speculative_config=MTP)
        llm = LLM(
            **options,
            kv_cache_dtype=cache_dtype,
            kv_cache_memory_bytes=ENGINE_CACHE_BYTES,
            enforce_eager=True,
        )
    return llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens


def run(options: argparse.Namespace) -> list[str]:
    """Returns a sentence for each ratio that is too low."""
    failures = []
    print(f"{'Tokens in the cache':<22}{'bf16':>10}{'int8':>10}{'Ratio':>7}")
    for name, tokens_with in (("By plan", _planned), ("In an engine", _in_an_engine)):
        bf16, int8 = (in_own_process(tokens_with, dtype) for dtype in ("auto", "int8"))
        print(f"{name:<22}{bf16:>10,}{int8:>10,}{int8 / bf16:>7.2f}", flush=True)
        if int8 < LEAST_RATIO * bf16:
            failures.append(f"{name}, int8 holds less than {LEAST_RATIO} times bf16's tokens.")
    return failures
