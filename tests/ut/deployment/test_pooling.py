"""What is decided for a pooling model before its weights load."""

import pytest
import torch
from transformers import AutoConfig

from tests.support import kimi, media
from tests.support.checkpoints import edit_config
from tests.support.manual import serve_commands
from tests.support.planning import run_plan, write_config
from tests.ut.cli.test_plan_families import QWEN3_8B, QWEN3_VL
from vllm_ascend.deployment.memory import pooling
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.deployment.refusals.config import notes
from vllm_ascend.device.runtime import current_chip

COMMANDS = serve_commands("Embeddings, rerankers and classifiers")
CLASSIFIER = dict(architectures=["Qwen3ForSequenceClassification"])


def test_encoders_are_refused_by_name(configure, target, tmp_path):
    AutoConfig.for_model("bert", architectures=["BertModel"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"\(BertModel\) is an encoder"):
        configure(str(tmp_path))
    with pytest.raises(ValueError, match="is an encoder"):
        configure(target, runner="pooling", hf_overrides={"is_causal": False})


@pytest.mark.nightly
def test_states_that_lack_their_last_norm_are_not_pooled(configure, checkpoints):
    with pytest.raises(ValueError, match="Pooling is not supported on Ascend for Kimi-K3"):
        configure(kimi.write(checkpoints), runner="pooling", language_model_only=True)


def test_settings_that_belong_to_the_other_runner(configure, target):
    speculation = dict(method="ngram", num_speculative_tokens=2)
    with pytest.raises(ValueError, match="Remove --speculative-config.*--kv-offloading-size"):
        configure(target, runner="pooling", speculative_config=speculation, kv_offloading_size=1)
    with pytest.raises(ValueError, match="Add --runner pooling"):
        configure(target, pooler_config=dict(dimensions=8))


def test_a_classifier_belongs_to_its_decoders_family(configure, target, tmp_path):
    assert list(notes(configure(edit_config(target, tmp_path / "a", **CLASSIFIER)))) == []
    with pytest.raises(ValueError, match="sets attention_bias"):
        configure(edit_config(target, tmp_path / "b", attention_bias=True, **CLASSIFIER))


@pytest.mark.parametrize("compilation", [{}, {"cudagraph_mode": "FULL_DECODE_ONLY"}])
def test_every_step_has_a_graph(configure, target, compilation):
    config = configure(target, runner="pooling", compilation_config=compilation)
    plan = plan_of(config, current_chip())
    assert {graph.pieces for graph in plan.target_graphs} == {4}
    assert max(plan.prompt_sizes) == plan.deployment.token_budget


def test_only_a_pooler_has_a_head_in_fp32(configure, target):
    assert configure(target, runner="pooling").model_config.head_dtype == torch.float32
    generating = configure(target, hf_overrides={"head_dtype": "float32"})
    assert generating.model_config.head_dtype == torch.bfloat16


def test_memory_is_set_aside_for_the_states_of_whole_prompts(configure, target):
    def reserve(task, **options):
        options |= dict(runner="pooling", pooler_config=dict(task=task), max_model_len=8192)
        return pooling.reserve(configure(target, max_num_batched_tokens=512, **options))

    assert reserve("embed") == 0
    assert reserve("token_embed") == 8192 * 128 * (2 + 4 + 4)
    assert reserve("token_embed", long_prefill_token_threshold=128) == 4 * reserve("token_embed")


@pytest.mark.nightly
@pytest.mark.parametrize("name", COMMANDS)
def test_the_manuals_commands(name, tmp_path, monkeypatch):
    """Each has the sizes of Qwen3-8B, without its head of 1.16 GiB."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen3_reranker.jinja").write_text("{{ messages }}")
    if "-VL-" in name:
        architectures = ["Qwen3VLForConditionalGeneration"]
        text = QWEN3_8B | QWEN3_VL | dict(max_position_embeddings=262144)
        vision = dict(out_hidden_size=4096)
        config = AutoConfig.for_model(
            "qwen3_vl", text_config=text, vision_config=vision, **media.TOKEN_IDS
        )
        config.update(dict(architectures=architectures, dtype="bfloat16"))
        config.save_pretrained(tmp_path)
        media.save_processor(tmp_path, patch_size=16, most_tokens=(16384, 12288))
        tower_gib = 1.07
    else:
        write_config(tmp_path, "qwen3", **QWEN3_8B, max_position_embeddings=40960)
        tower_gib = 0
    facts = run_plan(tmp_path, *COMMANDS[name])
    assert isinstance(facts, dict), facts
    print(facts["memory"], facts["limits"], facts["streams"])
    assert facts["memory"]["weights_gib"] == pytest.approx(14.10 + tower_gib, abs=0.3)
    assert facts["graph_mode"] == "PIECEWISE" and facts["batches"] == facts["notes"] == []
