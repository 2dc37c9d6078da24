"""What a user is told of each setting. These folders hold no weights."""

import json
import re

import pytest
from transformers import AutoConfig
from vllm.config import LoadConfig, LoRAConfig, SchedulerConfig, SpeculativeConfig, VllmConfig
from vllm.config.utils import replace

from tests.support import hybrids, latent, media
from tests.support.checkpoints import SHAPE, edit_config
from tests.support.planning import run_plan
from vllm_ascend.deployment.refusals.config import notes
from vllm_ascend.deployment.settings import review
from vllm_ascend.deployment.settings.rules import Ignored, Refused

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def drafting(**options):
    return {"speculative_config": NGRAM | options}


# By flag, the arguments of vllm.LLM that ask for it.
REFUSED = {
    "--enable-lora-embedding-modules": dict(enable_lora=True, enable_lora_embedding_modules=True),
    "--enable-tower-connector-lora": dict(enable_lora=True, enable_tower_connector_lora=True),
    "--kv-transfer-config.enable_kv_checksum": dict(
        kv_transfer_config=dict(enable_kv_checksum=True)
    ),
    "--ec-transfer-config": dict(
        ec_transfer_config=dict(ec_connector="ECExampleConnector", ec_role="ec_consumer")
    ),
    "--weight-transfer-config": dict(weight_transfer_config=dict(backend="hccl")),
    "--model-share-config": dict(model_share_config=dict(export=False)),
    "--watermark-config": dict(watermark_config=dict(key=1)),
    "--diffusion-config": dict(diffusion_config=dict(canvas_length=4)),
    "--enable-prompt-embeds": dict(enable_prompt_embeds=True),
    "--use-fp64-gumbel": dict(use_fp64_gumbel=True),
    "--quantization-config": dict(quantization_config=dict(linear="fp8_per_tensor")),
    "--video-pruning-rate": dict(video_pruning_rate=0.5),
    "--mm-encoder-only": dict(mm_encoder_only=True),
    "--mm-encoder-attn-backend": dict(mm_encoder_attn_backend="TORCH_SDPA"),
    "--mm-encoder-attn-dtype": dict(mm_encoder_attn_dtype="fp8"),
    "--kv-cache-dtype": dict(kv_cache_dtype="fp8"),
    "--mamba-ssm-cache-dtype": dict(mamba_ssm_cache_dtype="int8"),
    "--kv-offloading-backend": dict(kv_offloading_size=1, kv_offloading_backend="lmcache"),
    "--enable-extensible-kv-cache": dict(enable_extensible_kv_cache=True),
    "--all2all-backend": dict(all2all_backend="deepep_low_latency"),
    "--prefill-context-parallel-size": dict(prefill_context_parallel_size=2),
    "--enable-dbo": dict(enable_dbo=True),
    "--ubatch-size": dict(ubatch_size=2),
    "--eplb-config.policy": dict(eplb_config=dict(policy="stair")),
    "--eplb-config.communicator": dict(eplb_config=dict(communicator="hixl")),
    "--enable-hc-sp": dict(enable_hc_sp=True),
    "--speculative-config.attention_backend": drafting(attention_backend="TRITON_ATTN"),
    "--speculative-config.kv_cache_dtype": drafting(kv_cache_dtype="fp8"),
    "--attention-backend": dict(attention_backend="TRITON_ATTN"),
    "--attention-config.backend_per_kind": dict(
        attention_config=dict(backend_per_kind={"sliding_window": "TRITON_ATTN"})
    ),
    "--attention-config.hisparse_config": dict(attention_config=dict(hisparse_config={})),
    "--attention-config.use_non_causal": dict(attention_config=dict(use_non_causal=True)),
    "--compilation-config.cudagraph_mm_encoder": dict(
        compilation_config=dict(cudagraph_mm_encoder=True)
    ),
    "--load-format": dict(load_format="fastsafetensors"),
    "--cpu-offload-gb": dict(cpu_offload_gb=1),
    "--offload-group-size": dict(offload_group_size=2),
    "--enable-return-routed-experts": dict(enable_return_routed_experts=True),
    "--profiler-config.profiler": dict(profiler_config=dict(profiler="cuda")),
    "--profiler-config.torch_profiler_activities": dict(
        profiler_config=dict(
            profiler="torch", torch_profiler_dir="traces", torch_profiler_activities=["CPU", "CUDA"]
        )
    ),
}
# vLLM refuses these first, as it builds a nested config: the arguments, and its words.
REFUSED_BY_VLLM = {
    "--enable-sleep-mode": (dict(enable_sleep_mode=True), "Sleep mode is not supported"),
    "--checkpoint-prepare-on-startup": (dict(checkpoint_prepare_on_startup=True), "sleep_mode"),
    "--enable-cumem-allocator": (dict(enable_cumem_allocator=True), "cumem allocator"),
    "--enable-fault-tolerance": (dict(enable_fault_tolerance=True), "Fault tolerance requires"),
    "--enable-mamba-cache-stochastic-rounding": (
        dict(enable_mamba_cache_stochastic_rounding=True),
        "Stochastic rounding",
    ),
    "--eplb-config.initial_placement": (
        dict(eplb_config=dict(initial_placement="plan.npz")),
        "EPLB is not enabled",
    ),
    "--enable-elastic-ep": (dict(enable_elastic_ep=True), "(?i)elastic"),
    **{
        f"--speculative-config.{name}": (drafting(**{name: value}), f"{name} is not supported")
        for name, value in [
            ("draft_lm_head_quantization", "fp8"),
            ("xpress_topc", 4),
        ]
    },
}


@pytest.fixture(scope="module")
def seeing(checkpoints):
    return media.write(checkpoints)


def test_each_refusal_has_a_case(every_setting):
    refused = {each.flag for each in every_setting if isinstance(each.rule, Refused)}
    beside_int8 = {"--kv-cache-dtype-skip-layers"}  # test_int8_cache.py has the model for it.
    assert refused == REFUSED.keys() | REFUSED_BY_VLLM.keys() | beside_int8


@pytest.mark.parametrize("flag", REFUSED)
def test_a_refusal_names_its_flag_alone_with_a_cause_and_a_fix(configure, seeing, flag):
    with pytest.raises(ValueError) as refusal:
        configure(seeing, **REFUSED[flag])
    pattern = r"(--\S+)[^.]* is not supported on Ascend: [^.]+\. (?:Use|Remove)"
    assert re.findall(pattern, str(refusal.value)) == [flag], refusal.value
    assert "vLLM sets" not in str(refusal.value)


@pytest.mark.parametrize("flag", REFUSED_BY_VLLM)
def test_what_vllm_refuses_first(configure, target, flag):
    options, words = REFUSED_BY_VLLM[flag]
    with pytest.raises(ValueError, match=words):
        configure(target, **options)


def test_fault_tolerance_where_vllm_takes_it(configure, checkpoints):
    ranks = dict(data_parallel_size=2, data_parallel_rank=0)
    with pytest.raises(ValueError, match="--enable-fault-tolerance is not supported on Ascend"):
        configure(checkpoints.target("qwen3_moe"), enable_fault_tolerance=True, **ranks)


def test_every_ignored_setting_gets_a_line_and_nothing_reads_it(configure, seeing):
    usual = configure(seeing)
    model, parallel = usual.model_config, usual.parallel_config
    sections = {
        name: type(getattr(usual, name))()
        for name, value in vars(usual).items()
        if name.endswith("_config")
        and value is not None
        and name not in ("model_config", "scheduler_config", "additional_config")
    }
    sections["model_config"], sections["scheduler_config"] = (
        model,
        SchedulerConfig.default_factory(),
    )
    sections["speculative_config"] = SpeculativeConfig(
        target_model_config=model, target_parallel_config=parallel, **NGRAM
    )
    sections["lora_config"] = LoRAConfig()
    ignored, unusable = [], object()
    for name, section in sections.items():
        for setting in review.settings_of(section, f"{name}."):
            if isinstance(setting.rule, Ignored):
                setattr(setting.owner, setting.name, unusable)
                ignored.append(setting)
    config = VllmConfig()
    vars(config).update(sections, instance_id="")  # Past pydantic, which would refuse the values.
    config.__post_init__()
    assert len(ignored) > 100
    assert sorted(line.split()[0] for line in notes(config)) == sorted(s.flag for s in ignored)
    assert [setting.path for setting in ignored if setting.value is unusable] == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--attention_config.indexer_kv_dtype", "int8"],
        ["--compilation-config.mode", "3"],
        ["--moe-backend", "triton"],
        ["--dcp-comm-backend", "ag_rs"],
        ["--attention-config.backend_per_kind", '{"full_attention": "CUSTOM"}'],
    ],
    ids=lambda flags: flags[0],
)
def test_the_plan_notes_an_ignored_flag(checkpoints, flags):
    facts = run_plan(latent.write(checkpoints, "v3.2"), "--dtype", "bfloat16", *flags)
    assert not isinstance(facts, str), facts
    (note,) = facts["notes"]
    assert note.startswith(f"{flags[0].replace('n_c', 'n-c')} is ignored on Ascend: ")


@pytest.mark.parametrize(("is_hybrid", "given"), [(False, 32), (False, 256), (True, 200)])
def test_a_block_size_that_attention_cannot_read(configure, checkpoints, is_hybrid, given):
    model = hybrids.write(checkpoints) if is_hybrid else checkpoints.target("qwen3")
    config = configure(model, block_size=given, use_replayssm=True)
    assert (config.cache_config.block_size, config.cache_config.use_replayssm) == (128, False)
    assert [line.partition(" is ignored on Ascend: ")[0] for line in notes(config)] == [
        "--use-replayssm",
        f"--block-size {given}",
    ]


def test_a_hybrid_keeps_a_larger_block_size(configure, checkpoints):
    config = configure(hybrids.write(checkpoints), block_size=512)
    assert config.cache_config.block_size == 512 and not [*notes(config)]


def test_a_setting_for_images_is_ignored_without_them(configure, seeing):
    config = configure(seeing, language_model_only=True, mm_encoder_attn_backend="TORCH_SDPA")
    assert [line.split()[0] for line in notes(config)] == ["--mm-encoder-attn-backend"]


def test_default_flags_get_no_line(configure, checkpoints, target, seeing):
    moe, hybrid = checkpoints.target("qwen3_moe"), hybrids.write(checkpoints)
    mtp = dict(speculative_config={"method": "mtp"})
    deployments = [
        (target, {}),
        (target, dict(enforce_eager=True, optimization_level=0)),
        (target, dict(speculative_config=checkpoints.speculation("dflash", target))),
        (target, dict(compilation_config={"mode": 0}, pipeline_parallel_size=2)),
        (moe, dict(tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True)),
        (seeing, {}),
        (hybrid, mtp),
        (latent.write(checkpoints, "v3.2"), mtp),
        (latent.write(checkpoints, "glm-5"), {}),
    ]
    assert [note for model, flags in deployments for note in notes(configure(model, **flags))] == []
    assert run_plan(target, "--dtype", "bfloat16")["notes"] == []


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN"])
def test_a_backend_by_kind_cannot_slip_past_a_hybrid(configure, checkpoints, backend):
    per_kind = dict(backend_per_kind={"full_attention": backend})
    with pytest.raises(ValueError, match="backend_per_kind is not supported.*--attention-backend"):
        configure(hybrids.write(checkpoints), attention_config=per_kind)


def test_a_drafts_backend_is_not_blamed_on_the_targets_flag(configure, checkpoints):
    with pytest.raises(ValueError, match="config.attention_backend FLASH_ATTN for a hybrid"):
        configure(hybrids.write(checkpoints), **drafting(attention_backend="FLASH_ATTN"))


def test_gemma_4_is_refused_for_its_heads_and_not_for_vllms_choice(configure, tmp_path):
    AutoConfig.for_model("gemma4_text", architectures=["Gemma4ForCausalLM"]).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="head size 512") as refusal:
        configure(str(tmp_path))
    assert "backend" not in str(refusal.value)
    with pytest.raises(ValueError, match="--attention-backend TRITON_ATTN is not supported"):
        configure(str(tmp_path), attention_backend="TRITON_ATTN")


def test_what_vllm_derives_is_not_blamed_on_a_flag(configure, target, tmp_path):
    saved = {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ", "kv_cache_quant_algo": "FP8"}
    for model, options in [
        (edit_config(target, tmp_path, quantization_config=saved), {}),
        (target, dict(quantization="fp8_per_tensor")),
    ]:
        with pytest.raises(ValueError, match="quantization") as refusal:
            configure(model, **options)
        assert not re.search("--kv-cache|--quantization-config", str(refusal.value))


def test_a_refused_value_that_vllm_sets_is_blamed_on_the_model(configure, target):
    config = configure(target)
    config.attention_config.use_non_causal = True  # As for a diffusion model.
    (cause,) = review.causes(config)
    assert cause.startswith(f"vLLM sets attention_config.use_non_causal for the model {target}")
    replace(config)  # vLLM gives a block draft such a copy, which is served.


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(load_format="netloader"), "loader 'netloader'.*Check --load-format"),
        (dict(model_loader_extra_config={"SOURCE": []}), "SOURCE.*extra config"),
        (drafting(draft_load_config=LoadConfig(load_format="rfork")), "draft_load_config"),
        (drafting(draft_load_config=LoadConfig(load_format="ipc_cache")), "needs CUDA"),
        (dict(worker_cls="vllm_ascend.worker.worker.NPUWorker"), "--worker-cls .* be imported"),
        (dict(worker_cls="vllm.v1.worker.gpu_worker.Worker"), "cannot drive an NPU"),
        (dict(scheduler_cls="vllm_ascend.core.Scheduler"), "--scheduler-cls .* be imported"),
        (dict(worker_extension_cls="absent.Extension"), "--worker-extension-cls .* be imported"),
    ],
)
def test_what_only_a_worker_would_have_missed(configure, target, options, words):
    with pytest.raises(ValueError, match=words):
        configure(target, **options)


def test_a_width_for_each_layer(tmp_path):
    widths = dict(num_hidden_layers=2, num_experts=4, moe_topk=[2, 2], num_shared_expert=[1, 1])
    widths |= dict(architectures=["HunYuanMoEV1ForCausalLM"], dtype="bfloat16")
    AutoConfig.for_model("hunyuan_v1_moe", **SHAPE | widths).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"moe_intermediate_size": [64, 66]}))
    assert "use what is not supported" in run_plan(tmp_path, "-tp", 2)  # Hunyuan's own router.
    refusal = run_plan(tmp_path, "-tp", 4)
    assert "the 66 columns of each expert" in refusal and "Use 1 or 2." in refusal
