"""What a draft's config.json alone decides."""

import json

import pytest
import torch
from transformers import AutoConfig
from vllm.model_executor.models.qwen3_dflash import _dflash_layer_causal

from tests.support import latent, latent_drafts, trainers
from tests.support.checkpoints import DRAFT_SHAPE, MASK, SHAPE, WINDOWED
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.device.runtime import current_chip
from vllm_ascend.spec_decode.configs import trained_block_advice

OPTIONS = {"mask_token_id": MASK, "target_layer_ids": [28, 14]}
DFLASH = dict(architectures=["DFlashDraftModel"], block_size=8, dflash_config=OPTIONS)
HEAD = {"projector_type": "dspark", "markov_rank": 4}
DSPARK = DFLASH | {"architectures": ["DSparkDraftModel"], "dflash_config": OPTIONS | HEAD}
DEEPSPEC = dict(architectures=["Qwen3DSparkModel"], block_size=7, num_anchors=8, markov_rank=0)
EAGLE3 = dict(architectures=["LlamaForCausalLMEagle3"], model_type="llama", num_hidden_layers=1)
DEEPSPEC_EAGLE3 = dict(architectures=["Qwen3Eagle3Model"], target_layer_ids=[1, 9], ttt_length=7)
LATENT = latent_drafts.SHAPE | dict(architectures=["K3DSparkModel"], model_type="k3_dspark")
LATENT |= dict(mask_token_id=MASK, target_layer_ids=[0, 1], num_target_layers=2, markov_rank=4)
TWO = {"num_speculative_tokens": 2}


@pytest.fixture
def read(configure, deep_target, tmp_path_factory):
    def read(saved, speculation=None, target=deep_target, **options):
        folder = tmp_path_factory.mktemp("folder")  # vLLM guesses a method from the name.
        (folder / "config.json").write_text(
            json.dumps(DRAFT_SHAPE | {"model_type": "qwen3"} | saved)
        )
        speculation = {"model": str(folder)} | (speculation or {})
        return configure(target, speculative_config=speculation, **options)

    return read


@pytest.mark.parametrize(
    ("saved", "given", "method", "tokens", "states"),
    [
        (DFLASH, {}, "dflash", 7, [29, 15]),
        (DFLASH, {"method": "dflash"}, "dflash", 7, [29, 15]),
        (
            DFLASH | {"dflash_config": {"mask_token_id": 0, "block_size": 4}},
            {},
            "dflash",
            3,
            [2, 62],
        ),
        (DSPARK, {}, "dspark", 8, [29, 15]),
        (DSPARK | {"sample_from_anchor": False}, {"method": "dspark"}, "dspark", 7, [29, 15]),
        (DFLASH | {"dflash_config": OPTIONS | HEAD}, {}, "dspark", 8, [29, 15]),
        (DEEPSPEC | OPTIONS, {"method": "dflash"}, "dflash", 7, [29, 15]),
        (DEEPSPEC | OPTIONS, {"method": "dspark"}, "dflash", 7, [29, 15]),
        (EAGLE3, TWO, "eagle3", 2, [2, 32, 61]),
        (
            EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [7, 5, 6]}},
            *(TWO, "eagle3", 2, [6, 7, 8]),
        ),
        (
            EAGLE3 | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 64},
            *(TWO, "eagle3", 2, [2, 32, 61]),
        ),
        (DEEPSPEC_EAGLE3 | {"num_hidden_layers": 1}, {}, "eagle3", 7, [2, 10]),
    ],
)
def test_the_checkpoint_gives_method_k_and_layers(read, saved, given, method, tokens, states):
    spec = read(saved, given).speculative_config
    assert (spec.method, spec.num_speculative_tokens) == (method, tokens)
    assert spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids == states
    assert trained_block_advice(spec) is None


def with_options(**options):
    return DFLASH | {"dflash_config": OPTIONS | options}


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        (DFLASH | {"hidden_size": 256}, "hidden size of 256, but the model .* has 128"),
        (EAGLE3 | {"target_hidden_size": 64}, "hidden size of 64, but the model .* has 128"),
        (DSPARK | {"vocab_size": 300}, "vocabulary of 300, but the model .* has 320"),
        (EAGLE3 | {"draft_vocab_size": 400}, "vocabulary of 400, but the model .* has 320"),
        (with_options(mask_token_id=320), "mask token 320, but .* a vocabulary of 320"),
        (with_options(mask_token_id=None), 'names no "mask_token_id"'),
        (with_options(target_layer_ids=[1, 64]), r"layers \[1, 64\], but .* has 64 layers"),
        (with_options(target_layer_ids=[-2]), r"layers \[-2\], but .* has 64 layers"),
        (DFLASH | {"num_target_layers": 36}, "trained on 36 layers .* but the model .* has 64"),
        (with_options(target_layer_ids="1,9"), "target layers are '1,9'"),
        (with_options(projector_type="domino"), "has a domino head"),
        (with_options(**HEAD, markov_head_type="lstm"), "the Markov head 'lstm'"),
        (with_options(aux_hidden_stream="sum"), "the .aux_hidden_stream. 'sum'"),
        (LATENT, "only beside a model that has it too"),
        (LATENT | {"target_num_hidden_layers": 93}, "trained on 93 layers"),
        (
            with_options(attention_mode="mla", mla_use_output_gate=True) | latent_drafts.SHAPE,
            "gated latent attention",
        ),
        (LATENT | {"rope_interleave": False}, "without interleaved rotary pairs"),
        (DEEPSPEC_EAGLE3, "2 layers that each read the embedding"),
        (with_options(mask_token_id=999) | {"hidden_size": 256}, "size of 256.* mask token 999"),
    ],
)
def test_refusals(read, saved, named):
    with pytest.raises(ValueError, match=named):
        read(saved, TWO)


def test_a_latent_block_has_at_most_16_rows(read, checkpoints):
    with pytest.raises(ValueError, match="Set .* to at most 16"):
        read(LATENT, {"num_speculative_tokens": 17}, latent.write(checkpoints, "kimi"))


@pytest.mark.parametrize(
    ("saved", "variable", "stream"),
    [
        (DFLASH, None, "prefix"),
        (DFLASH, "1", "attn_res"),
        (DSPARK, None, "attn_res"),
        (DSPARK, "0", "prefix"),
        (DSPARK | {"_torchspec_version": "0.1.0"}, None, "prefix"),
        (with_options(aux_hidden_stream="prefix"), "1", "prefix"),
    ],
)
def test_the_stream_that_a_draft_reads(read, monkeypatch, saved, variable, stream):
    if variable:
        monkeypatch.setenv("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM", variable)
    draft = read(saved).speculative_config.draft_model_config
    assert draft.hf_config.aux_hidden_stream == stream


def test_a_method_that_is_not_the_checkpoints(read):
    with pytest.raises(ValueError, match="Use method='dspark'"):
        read(DSPARK, {"method": "dflash"})


@pytest.mark.nightly
def test_a_target_that_does_not_show_its_layers(read, tmp_path):
    shape = SHAPE | dict(architectures=["MixtralForCausalLM"])
    AutoConfig.for_model("mixtral", **shape).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="MixtralForCausalLM does not give its layers' states"):
        read(DFLASH, target=str(tmp_path))
    read(DFLASH, target=str(tmp_path), model_impl="transformers")


@pytest.mark.parametrize(("saved", "trained"), [(DFLASH, 7), (DSPARK, 8)])
def test_k_beyond_the_trained_block(read, caplog, saved, trained):
    spec = read(saved, {"num_speculative_tokens": trained + 1}).speculative_config
    advice = trained_block_advice(spec)
    assert f"blocks of 8, which give {trained} draft tokens" in advice
    assert caplog.messages.count(advice) == 1


@pytest.mark.parametrize("saved", [DFLASH, DSPARK, EAGLE3], ids=["dflash", "dspark", "eagle3"])
def test_a_drafts_own_dtype_ranks_and_graphs(read, saved):
    given = TWO | {"draft_tensor_parallel_size": 1, "enforce_eager": True}
    config = read(saved | {"dtype": "bfloat16"}, given, dtype="float16", tensor_parallel_size=2)
    spec, plan = config.speculative_config, plan_of(config, current_chip())
    assert spec.draft_model_config.dtype == torch.bfloat16
    assert spec.draft_parallel_config.tensor_parallel_size == 2
    assert plan.target_graphs and not plan.draft_graphs


@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.parametrize(("non_causal", "causal"), [(False, [True, False]), (True, [False, False])])
def test_speculators_windows(configure, checkpoints, target, tmp_path, method, non_causal, causal):
    settings = dict(layers=WINDOWED, sliding_window_non_causal=non_causal)
    trainers.speculators_block(tmp_path, checkpoints.models[target], method, **settings)
    spec = configure(target, speculative_config={"model": str(tmp_path)}).speculative_config
    config = spec.draft_model_config.hf_config
    assert [_dflash_layer_causal(config, layer) for layer in (0, 1)] == causal
    assert (spec.method, spec.num_speculative_tokens) == (method, 3)
    assert config.dtype == torch.float32
