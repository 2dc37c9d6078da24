"""The class of every field of vLLM's configuration. A test fails when one is missing.

A rule that ignores or refuses a nested config covers all of that config's fields.
"""

from vllm.config import CompilationMode, VllmConfig
from vllm.config.quantization import resolve_quantization_config
from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.deployment import int8_cache
from vllm_ascend.deployment.settings.rules import (
    Derived,
    Ignored,
    Nested,
    Neutral,
    Refused,
    Rule,
    Served,
)
from vllm_ascend.deployment.support import BACKENDS, FORMATS, METHODS, QUANTIZATIONS


def _takes_media(config: VllmConfig) -> bool:
    return config.model_config.supports_multimodal_inputs


def _mixes_backends(config: VllmConfig) -> bool:
    attention = config.attention_config
    chosen = attention.backend.name if attention.backend else "CUSTOM"
    return any(backend.name != chosen for backend in attention.backend_per_kind.values())


def _checkpoint_sets_cache_dtype(config: VllmConfig) -> bool:
    saved = resolve_kv_cache_dtype_string("auto", config.model_config)
    return saved == config.cache_config.cache_dtype


def _quantization_is_a_shorthand(config: VllmConfig) -> bool:
    model = config.model_config
    return resolve_quantization_config(model.quantization, None) == model.quantization_config


# Causes that several rules share. Each completes "... is not supported on Ascend: ".
OTHER_KERNELS = "it tunes kernels of other devices"
OTHER_MODELS = "it is for models that are not served"
NO_COMPILER = "torch.compile is not used"
NO_MICROBATCHES = "a step is not split into microbatches"
NO_OFFLOADING = "weights stay on the card"
NO_RECOVERY = "ranks cannot join, leave or recover"
NO_SLEEP = "there is no sleep mode"
NO_ENCODER_SERVER = "the vision tower runs in the server that prefills"
NO_TOWER_GRAPHS = "the vision tower runs eagerly"
ONE_TOWER_ATTENTION = "the vision tower has one attention operator, in the model's dtype"
ADAPTED_LAYERS = "only the decoder's attention and dense MLPs take adapters"
WHOLE_STATES = "recurrent states are stored whole, in floating point"
CACHE_DTYPE = f"only sparse latent attention has a quantised KV cache, in {INT8}"
ATTENTION_BACKEND = "vLLM's other backends are for other devices"

CUDA_LOADERS = ("fastsafetensors", "instanttensor", "ipc_cache", "model_share", "modelexpress")

TABLE: dict[str, list[Rule]] = {
    "VllmConfig": [
        Nested(
            """model_config cache_config parallel_config scheduler_config device_config
            load_config offload_config attention_config aux_output_config mamba_config
            kernel_config speculative_config structured_outputs_config observability_config
            logging_config compilation_config profiler_config kv_events_config ec_events_config
            ec_manager_config reasoning_config watchdog_config kv_transfer_config lora_config"""
        ),
        Served("optimization_level performance_mode"),
        Served("additional_config"),  # migration.py has a class for each key.
        Neutral("shutdown_timeout"),
        Derived("instance_id num_hash_lookahead_tokens quant_config"),
        Refused("ec_transfer_config", NO_ENCODER_SERVER),
        Refused(
            "weight_transfer_config",
            "vLLM's transfer engines need NCCL or CUDA's IPC",
            fix="Remove it, and load new weights with reload_weights.",
        ),
        Refused("model_share_config", "copying a peer's weights needs CUDA"),
        Refused("watermark_config", "the sampler has no watermark"),
        Refused("diffusion_config", OTHER_MODELS),
        Ignored("engram_config", "an n-gram table is shared out over the cards"),
    ],
    "ModelConfig": [
        Nested("multimodal_config pooler_config"),
        # refusals/ holds the first line's to what the model then needs.
        Served(
            """model runner convert dtype quantization max_model_len hf_overrides model_impl
            model_class_overrides disable_sliding_window enforce_eager seed max_logprobs
            logprobs_mode return_sampling_mask enable_trace_replay masked_token_ids
            logits_processors"""
        ),
        Neutral(
            """tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init trust_remote_code
            revision code_revision hf_config_path hf_token config_format served_model_name
            generation_config override_generation_config allowed_local_media_path
            allowed_media_domains allow_deprecated_quantization io_processor_plugin
            renderer_num_workers"""
        ),
        Derived(
            """model_weights hf_config hf_text_config is_submodel_config
            word_embeddings_untied_by_checkpoint spec_target_max_model_len"""
        ),
        Ignored(
            """sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
            enable_nccl_comm_suspend""",
            NO_SLEEP,
        ),
        Refused("enable_sleep_mode checkpoint_prepare_on_startup enable_cumem_allocator", NO_SLEEP),
        Refused("enable_prompt_embeds", "a prompt must be text or token ids"),
        Refused("use_fp64_gumbel", "the cores have no fp64"),
        Refused(
            "quantization_config",
            "weights are not quantised while they load",
            fix="Remove it, and use a W8A8 checkpoint.",
            implied=_quantization_is_a_shorthand,
        ),
    ],
    "PoolerConfig": [
        Served(
            """task pooling_type seq_pooling_type tok_pooling_type use_activation dimensions
            logit_mean logit_sigma step_tag_id returned_token_ids"""
        ),
        # vLLM takes the last one's kernel only for CUDA's tensors.
        Neutral("enable_chunked_processing max_embed_len enable_flash_late_interaction"),
    ],
    "MultiModalConfig": [
        Served(
            """language_model_only limit_per_prompt enable_mm_embeds mm_device_do_normalize
            mm_encoder_tp_mode skip_mm_profiling"""
        ),
        Neutral(
            """media_io_kwargs mm_processor_kwargs mm_processor_cache_gb mm_processor_cache_type
            mm_hasher_algorithm mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name
            mm_tensor_ipc interleave_mm_strings"""
        ),
        Derived("allow_missing_mm_embeddings"),
        Ignored(
            """mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
            mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap""",
            ONE_TOWER_ATTENTION,
        ),
        Ignored("mm_ipc_gpu_memory_gb", "the front end decodes on the host"),
        Ignored("video_pruning_method", "video is not pruned"),
        Refused("video_pruning_rate", "video is not pruned", matters=_takes_media),
        Refused("mm_encoder_only", NO_ENCODER_SERVER),
        Refused(
            "mm_encoder_attn_backend mm_encoder_attn_dtype",
            ONE_TOWER_ATTENTION,
            matters=_takes_media,
        ),
    ],
    "CacheConfig": [
        Served(
            """block_size gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override
            enable_prefix_caching prefix_match_unit mamba_block_size mamba_cache_dtype
            enable_mamba_shared_prefix_checkpoint"""
        ),
        Neutral("prefix_caching_hash_algo prefix_cache_retention_interval"),
        Derived(
            """user_specified_block_size kv_cache_layout is_attention_free sliding_window
            sliding_window_cache_dtype mamba_page_size_padded skip_page_size_padded
            use_kda_recoverssm num_gpu_blocks num_cpu_blocks effective_attention_block_size
            kv_cache_size_tokens kv_cache_max_concurrency hash_block_size
            cache_hit_alignment_tokens _block_size_resolved _extensible_kv_cache_resolved"""
        ),
        Ignored("kv_sharing_fast_prefill swa_bounded_replay", OTHER_MODELS),
        Ignored("use_replayssm replayssm_buffer_len", WHOLE_STATES),
        Refused(
            "cache_dtype",
            CACHE_DTYPE,
            values=("auto", *FORMATS, INT8),
            implied=_checkpoint_sets_cache_dtype,
        ),
        Refused(
            "kv_cache_dtype_skip_layers",
            "a model's layers all keep their KV cache in one form",
            matters=int8_cache.is_wanted,
        ),
        Refused("mamba_ssm_cache_dtype", WHOLE_STATES, values=("auto", "float32", *FORMATS)),
        Served("kv_offloading_size"),
        Refused("kv_offloading_backend", "LMCache has no build for it", values=("native",)),
        Refused("enable_extensible_kv_cache", "the KV cache is allocated once"),
    ],
    "ParallelConfig": [
        Served(
            """tensor_parallel_size pipeline_parallel_size data_parallel_size nnodes
            enable_expert_parallel expert_placement_strategy enable_ep_weight_filter
            enable_batch_sharded_sampling distributed_executor_backend data_parallel_backend
            distributed_timeout_seconds disable_custom_all_reduce assigned_physical_gpu_ids
            numa_bind numa_bind_nodes numa_bind_cpus worker_cls"""
        ),
        Neutral(
            """data_parallel_size_local data_parallel_rank data_parallel_master_ip
            data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds
            data_parallel_external_lb data_parallel_hybrid_lb dp_sync_interval master_addr
            master_port node_rank cpu_distributed_timeout_seconds worker_extension_cls"""
        ),
        Derived(
            """data_parallel_rank_local data_parallel_master_port data_parallel_index world_size
            rank is_moe_model mori_ep_v2 ray_runtime_env placement_group _numa_bind_auto
            _all2all_backend_auto_one_sided _data_parallel_master_port_list _coord_store_port
            _allow_auto_resolve_cp_interleave_size _api_process_count _api_process_rank"""
        ),
        Served("decode_context_parallel_size cp_kv_cache_interleave_size"),
        Ignored("dcp_kv_cache_interleave_size", "--cp-kv-cache-interleave-size has replaced it"),
        Ignored("dcp_comm_backend", "ranks exchange their results all-to-all", unless=("a2a",)),
        Ignored("dcp_q_replicate", "ranks gather their queries", unless=(False,)),
        # vLLM fills these in before we see them, and only refused features read them.
        Derived("elastic_ep_max_dp_size dbo_schedule"),
        Served("enable_eplb"),
        Nested("eplb_config"),
        Ignored("fault_tolerance_config", NO_RECOVERY),
        Ignored("dbo_decode_token_threshold dbo_prefill_token_threshold", NO_MICROBATCHES),
        Ignored("all2all_timeout_seconds", OTHER_KERNELS),
        Ignored("enable_shm_tensor_arena ray_workers_use_nsight", "it is for CUDA"),
        Ignored("max_parallel_loading_workers", "all ranks load at once"),
        Ignored(
            "disable_nccl_for_dp_synchronization",
            "data-parallel ranks always agree on a step over gloo",
            unless=(True,),
        ),
        Refused(
            "all2all_backend",
            "the chip and the sizes decide between MC2 and an all-gather",
            values=("auto", "allgather_reducescatter"),
        ),
        Refused("prefill_context_parallel_size", "a prompt's rows are not split", values=(1,)),
        Refused("enable_dbo", NO_MICROBATCHES),
        Refused("ubatch_size", NO_MICROBATCHES, values=(1,)),
        Refused("enable_elastic_ep enable_fault_tolerance", NO_RECOVERY),
        Refused("enable_hc_sp", OTHER_MODELS),
    ],
    "EPLBConfig": [
        Served(
            """window_size step_interval num_redundant_experts draft_num_redundant_experts
            use_async rebalance enable_migration_batching log_balancedness
            log_balancedness_interval"""
        ),
        Refused("policy", "experts are placed by vLLM's own policy", values=("default",)),
        Refused("communicator", "experts move through the hosts", values=("torch_gloo",)),
        Refused("initial_placement", OTHER_MODELS),
    ],
    "SchedulerConfig": [
        Served(
            """max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
            long_prefill_token_threshold enable_chunked_prefill encoder_cache_size
            disable_hybrid_kv_cache_manager async_scheduling async_scheduling_depth"""
        ),
        Neutral(
            """policy scheduler_cls long_prefill_token_threshold_adaptive pp_microbatch_min_tokens
            max_num_queued_reqs max_num_queued_tokens disable_chunked_mm_input watermark
            scheduler_reserve_full_isl prefill_schedule_interval enable_prefill_hold
            prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window
            cache_aware_admission_threshold stream_interval"""
        ),
        Derived("runner_type is_multimodal_model max_num_encoder_input_tokens"),
        Neutral("max_num_inflight_kv_loads max_async_kv_loads_per_step"),
    ],
    "SpeculativeConfig": [
        Nested("draft_load_config"),
        # vLLM may infer these from the draft, so refusals/ words what it says of other values.
        Served("method", values=METHODS),
        Served("quantization", values=QUANTIZATIONS),
        Served("rejection_sample_method", values=("standard", "block", "fly", "synthetic")),
        Served("draft_sample_method", values=("greedy", "probabilistic")),
        Served("prefill_skip_draft_verification prefill_context_kv_only"),
        Served("index_share_for_mtp_iteration", values=(True, False)),
        Served("draft_decode_context_parallel_size"),
        Served(
            """model subfolder num_speculative_tokens num_speculative_tokens_per_batch_size
            enforce_eager max_model_len draft_tensor_parallel_size enable_adaptive_verification
            use_local_argmax_reduction draft_temperature_scale dspark_draft_topk speculator_options
            prompt_lookup_min prompt_lookup_max synthetic_acceptance_rates
            synthetic_acceptance_length fly_window_size fly_entropy_threshold fly_entropy_top_k"""
        ),
        Neutral("revision code_revision"),
        Neutral("tensor_parallel_size"),  # It exists for vLLM to refuse it.
        Derived(
            """custom_method target_model_config target_parallel_config draft_model_config
            draft_parallel_config resolved_draft_num_redundant_experts"""
        ),
        Ignored("moe_backend", OTHER_KERNELS),
        Served("draft_enable_eplb"),
        Ignored("parallel_drafting", "the method decides that"),
        Ignored(
            """suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
            suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor
            suffix_decoding_min_token_prob""",
            "there is no suffix decoding",
        ),
        Refused("attention_backend", ATTENTION_BACKEND, values=BACKENDS),
        Refused("kv_cache_dtype", CACHE_DTYPE, values=("auto", *FORMATS, INT8)),
        Refused("draft_lm_head_quantization", "the cores have no FP8 or FP4"),
        Refused("xpress_topc", "it is for drafts that are not served"),
    ],
    "AttentionConfig": [
        Ignored(
            "indexer_kv_dtype",
            "an indexer keeps its keys in the model's dtype",
            unless=("bf16",),
        ),
        Ignored(
            """flash_attn_version flash_attn_max_num_splits_for_cuda_graph
            tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph use_trtllm_attention
            disable_flashinfer_q_quantization mla_prefill_backend use_prefill_query_quantization
            flashinfer_paged_backend trtllm_ragged_backend indexer_logits_dtype
            sparse_mla_shard_q sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens
            sparse_mla_force_mqa sparse_mla_prefill_workspace_factor flex_attn_block_m
            flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size""",
            OTHER_KERNELS,
        ),
        Ignored(
            """minimax_m3_msa_decode_backend minimax_m3_indexer_cp indexer_decode_cp
            indexer_sparse_logits""",
            OTHER_MODELS,
        ),
        Refused("backend", ATTENTION_BACKEND, values=BACKENDS),
        Refused(
            "backend_per_kind",
            "all of a model's layers use one backend",
            fix="Remove it, and use --attention-backend.",
            matters=_mixes_backends,
        ),
        Refused("hisparse_config", NO_OFFLOADING),
        Refused("use_non_causal", "a target's attention is causal"),
    ],
    "CompilationConfig": [
        Served(
            """cudagraph_mode cudagraph_capture_sizes max_cudagraph_capture_size
            prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
            decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests
            max_decode_cudagraph_capture_tokens"""
        ),
        Derived(
            """local_cache_dir enabled_custom_ops disabled_custom_ops traced_files
            compilation_time encoder_compilation_time static_forward_context
            static_all_moe_layers"""
        ),
        Ignored("mode", NO_COMPILER, unless=(CompilationMode.NONE.name,)),
        Ignored(
            """backend debug_dump_path cache_dir compile_cache_save_format ir_enable_torch_wrap
            splitting_ops compile_mm_encoder compile_sizes compile_ranges_endpoints
            inductor_compile_config inductor_passes use_inductor_graph_partition pass_config
            dynamic_shapes_config fast_moe_cold_start""",
            NO_COMPILER,
        ),
        Ignored("custom_ops", "Ascend's operators are always used", unless=(["all"],)),
        Ignored(
            "use_breakable_cudagraph cudagraph_num_of_warmups cudagraph_copy_inputs",
            "vLLM decides that itself",
        ),
        Ignored("cudagraph_specialize_lora", "steps without adapters always have their own graphs"),
        Ignored(
            """cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes
            decoder_replay_trim_threshold""",
            OTHER_MODELS,
        ),
        Ignored(
            """encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget
            encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_max_frames_per_batch""",
            NO_TOWER_GRAPHS,
        ),
        Refused("cudagraph_mm_encoder", NO_TOWER_GRAPHS, matters=_takes_media),
    ],
    "KernelConfig": [
        Served("enable_jit_warmup"),
        Ignored("ir_op_priority", "Ascend's operators are always used"),
        Ignored(
            """moe_backend linear_backend linear_backend_per_quant sparse_indexer_topk_backend
            enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
            enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup
            enable_cutedsl_warmup deepep_v2_do_expand deepep_v2_do_cpu_sync monokernel
            amd_kernels step5_attention_backend flashinfer_sparse_mla_kernel
            rdna_hybrid_w4a16_prefill_dequant b12x_moe_uncompressed_scales""",
            OTHER_KERNELS,
        ),
    ],
    "MambaConfig": [
        Ignored(
            "backend prefill_backend ssu_algorithm stochastic_rounding_philox_rounds", OTHER_KERNELS
        ),
        Refused("enable_stochastic_rounding", "recurrent states are rounded to nearest"),
    ],
    "LoadConfig": [
        Neutral(
            """download_dir safetensors_load_strategy safetensors_prefetch_num_threads
            safetensors_prefetch_block_size model_loader_extra_config ignore_patterns
            use_tqdm_on_load release_weight_page_cache shuffle_safetensors_files"""
        ),
        Ignored("device pt_load_map_location", "weights go through the host to each rank's card"),
        # Plugins may add formats. refusals/loading.py refuses a name that nobody has registered.
        Refused(
            "load_format",
            "that loader needs CUDA",
            only=CUDA_LOADERS,
        ),
    ],
    "OffloadConfig": [Nested("uva prefetch"), Ignored("offload_backend", NO_OFFLOADING)],
    "UVAOffloadConfig": [
        Ignored("cpu_offload_params", NO_OFFLOADING),
        Refused("cpu_offload_gb", NO_OFFLOADING),
    ],
    "PrefetchOffloadConfig": [
        Ignored("offload_num_in_group offload_prefetch_step offload_params", NO_OFFLOADING),
        Refused("offload_group_size", NO_OFFLOADING),
    ],
    "AuxOutputConfig": [
        Ignored(
            "compact_layers max_bytes object_key_prefix object_store object_store_extra_config",
            "routing is not recorded",
        ),
        Refused("enable_return_routed_experts", "routing is not recorded"),
    ],
    "ProfilerConfig": [
        Served(
            """torch_profiler_dir torch_profiler_with_stack torch_profiler_with_flops
            torch_profiler_record_shapes torch_profiler_with_memory detailed_trace_annotation
            delay_iterations max_iterations warmup_iterations active_iterations wait_iterations"""
        ),
        Neutral("ignore_frontend"),
        # Only the front end's own profile, which is PyTorch's, reads this.
        Neutral("torch_profiler_use_gzip"),
        Ignored(
            """torch_profiler_dump_cuda_time_total capture_torch_profiler proton_profiler_dir
            proton_context proton_data proton_backend proton_mode proton_hook
            proton_output_format proton_graph_attribution""",
            "only torch_npu's profiler sees the card",
        ),
        Refused("profiler", "only torch_npu's profiler sees the card", values=("torch",)),
        Refused(
            "torch_profiler_activities",
            "torch_npu's profiler records the host and the NPU",
            values=("CPU", "PrivateUse1"),
        ),
    ],
    "ObservabilityConfig": [
        Served("cudagraph_metrics jit_monitor_mode jit_monitor_verbose"),
        Neutral(
            """show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces
            per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample
            custom_histogram_buckets enable_mfu_metrics enable_mm_processor_stats
            enable_logging_iteration_details"""
        ),
        Ignored("enable_layerwise_nvtx_tracing", "it is for CUDA"),
    ],
    "DeviceConfig": [Derived("device device_type")],
    "StructuredOutputsConfig": [
        Neutral(
            """backend disable_any_whitespace disable_additional_properties reasoning_parser
            reasoning_parser_plugin enable_in_reasoning"""
        ),
    ],
    "ReasoningConfig": [
        Neutral("reasoning_parser reasoning_start_str reasoning_end_str"),
        Derived(
            """_reasoning_start_token_ids _reasoning_end_token_ids
            _natural_reasoning_end_token_ids _enabled"""
        ),
    ],
    "KVTransferConfig": [
        # refusals/transfer.py holds these to the table of connectors.
        Served("kv_connector kv_connector_module_path kv_connector_extra_config kv_role kv_port"),
        Neutral("engine_id kv_load_failure_policy"),
        Ignored("kv_buffer_device enable_permute_local_kv", "blocks leave the card as they are"),
        Refused("enable_kv_checksum", "vLLM's checksum kernels are for other devices"),
    ],
    "KVEventsConfig": [
        Neutral(
            """enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm
            max_queue_size topic"""
        ),
        Derived("_frontend_endpoint"),
    ],
    "ECEventsConfig": [
        Neutral(
            """enable_ec_cache_events publisher endpoint replay_endpoint buffer_steps hwm
            max_queue_size topic"""
        ),
    ],
    "LoRAConfig": [
        Served("max_loras max_lora_rank max_cpu_loras target_modules"),
        Neutral("default_mm_loras"),
        Ignored("split_k_reduction", OTHER_KERNELS),
        Ignored("lora_dtype", "adapters are kept in the model's dtype"),
        Ignored("fully_sharded_loras", "it would add a collective to every layer"),
        Ignored("specialize_active_lora", "one graph serves any number of adapters"),
        Ignored(
            """max_expert_lora_rank enable_mixed_moe_lora_format enable_moe_shared_loras
            max_lora_cls_labels""",
            ADAPTED_LAYERS,
        ),
        Refused("enable_embedding_modules enable_tower_connector_lora", ADAPTED_LAYERS),
    ],
    "EncoderCacheManagerConfig": [Neutral("encoder_cache_manager_cls manager_config")],
    "LoggingConfig": [Neutral("log_level formatter configure_logging pylogging_config_file")],
    "WatchdogConfig": [Neutral("timeout check_interval dump_dir")],
}

# The flags that are not named after their fields.
FLAGS = {
    "lora_config.enable_embedding_modules": "--enable-lora-embedding-modules",
    "lora_config.split_k_reduction": "--lora-split-k-reduction",
    "parallel_config.eplb_config.communicator": "--eplb-config.communicator",
    "parallel_config.eplb_config.initial_placement": "--eplb-config.initial_placement",
    "parallel_config.eplb_config.policy": "--eplb-config.policy",
    "attention_config.backend": "--attention-backend",
    "cache_config.cache_dtype": "--kv-cache-dtype",
    "mamba_config.backend": "--mamba-backend",
    "mamba_config.prefill_backend": "--mamba-prefill-backend",
    "mamba_config.ssu_algorithm": "--mamba-ssu-algorithm",
    "mamba_config.enable_stochastic_rounding": "--enable-mamba-cache-stochastic-rounding",
    "mamba_config.stochastic_rounding_philox_rounds": "--mamba-cache-philox-rounds",
}


def rules_of(config_class: type) -> dict[str, Rule]:
    return {name: rule for rule in TABLE[config_class.__name__] for name in rule.fields.split()}
