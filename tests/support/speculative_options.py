"""Speculative configurations that, between them, hold every served value of every option.

tests/e2e/test_speculative_options.py runs each, and tests/ut/deployment/settings finds what they
leave out.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    # As in --speculative-config, but "model" and "subfolder" name a kind of tiny draft.
    options: dict
    engine: dict = field(default_factory=dict)
    nightly: bool = True


def drafts(method, tokens=3, **options):
    return dict(method=method, num_speculative_tokens=tokens, **options)


SAMPLED = dict(draft_sample_method="probabilistic")
CASES = {
    "block": Case(
        drafts(
            "dflash",
            subfolder="dflash",
            rejection_sample_method="block",
            draft_temperature_scale=0.5,
            draft_load_config={"load_format": "safetensors"},
            attention_backend="CUSTOM",
            kv_cache_dtype="auto",
            max_model_len=32,  # Shorter than a prompt.
            **SAMPLED,
        ),
        dict(max_num_seqs=20),
        nightly=False,
    ),
    "fly": Case(
        drafts(
            "eagle3",
            tokens=4,
            model="eagle3-reduced",
            draft_sample_method="greedy",
            use_local_argmax_reduction=True,
            rejection_sample_method="fly",
            fly_window_size=1,
            fly_entropy_threshold=0.1,
            fly_entropy_top_k=2,
        ),
        nightly=False,
    ),
    "synthetic-rates": Case(
        drafts(
            "dspark",
            model="dspark",
            enforce_eager=True,
            dspark_draft_topk=8,
            rejection_sample_method="synthetic",
            synthetic_acceptance_rates=[1.0, 1.0, 0.0],
            **SAMPLED,
        ),
        nightly=False,
    ),
    "block-of-lookups": Case(
        drafts(
            "ngram_gpu", prompt_lookup_min=1, prompt_lookup_max=4, rejection_sample_method="block"
        ),
        dict(max_num_seqs=20),
    ),
    "schedule": Case(
        drafts(
            "ngram",
            prompt_lookup_min=2,
            prompt_lookup_max=3,
            rejection_sample_method="standard",
            num_speculative_tokens_per_batch_size=[[1, 2, 3], [3, 4, 1]],
        )
    ),
    # tests/e2e/test_lookup.py turns it on.
    "no-lookup": Case(drafts("dflash", model="dflash", speculator_options={"lookup": False})),
    "adaptive": Case(
        drafts("dspark", model="dspark", enable_adaptive_verification=True, **SAMPLED)
    ),
    "two-ranks": Case(
        drafts(
            "dflash",
            model="speculators-reduced",
            draft_tensor_parallel_size=2,
            use_local_argmax_reduction=True,
        ),
        dict(tensor_parallel_size=2),
    ),
    "own-choices": Case(
        drafts(
            "mtp",
            index_share_for_mtp_iteration=False,
            rejection_sample_method="synthetic",
            synthetic_acceptance_length=2.0,
            **SAMPLED,
        )
    ),
    "shared-choices": Case(drafts("mtp", index_share_for_mtp_iteration=True, **SAMPLED)),
    "fp8": Case(drafts("dflash", model="dflash", quantization="fp8", **SAMPLED)),
    "mxfp8": Case(drafts("dflash", model="dflash", quantization="mxfp8", **SAMPLED)),
    "nvfp4": Case(drafts("dflash", model="dflash", quantization="modelopt", **SAMPLED)),
    "bfloat16": Case(
        drafts(
            "dflash",
            model="dflash",
            quantization="ascend",
            kv_cache_dtype="bfloat16",
            attention_backend="FLASH_ATTN",
            **SAMPLED,
        ),
        dict(dtype="bfloat16"),
    ),
    "float16": Case(
        drafts(
            "dflash",
            model="dflash",
            quantization="compressed-tensors",
            kv_cache_dtype="float16",
            **SAMPLED,
        ),
        dict(dtype="float16"),
    ),
}
# An MTP layer takes these from its target, and needs that family's reference. The tests of those
# targets name them.
V4_RELEASE = dict(quantization="deepseek_v4_fp8")
INT8_CACHE = dict(kv_cache_dtype="int8")
SHARDED_DRAFT = dict(draft_decode_context_parallel_size=2)
UNBALANCED_DRAFT = dict(draft_enable_eplb=False)
