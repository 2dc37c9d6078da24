"""A checkpoint that does not fit its model is refused, by the name of the tensor."""

import os

import pytest
import torch

from tests.support.checkpoints import edit_config
from tests.support.damage import complaints, damaged, loading, tensors_of
from tests.support.engine import EXACT, Engine
from tests.support.reference import assert_greedy

LAYER = "model.layers.1."
DOWN, KEYS = f"{LAYER}mlp.down_proj.weight", f"{LAYER}self_attn.k_proj.weight"
EXPERT = f"{LAYER}mlp.experts.3.up_proj.weight"
OUTPUT, BIAS = f"{LAYER}self_attn.o_proj.weight", f"{LAYER}self_attn.o_proj.bias"
BACKENDS = ["vllm", pytest.param("transformers", marks=pytest.mark.nightly)]


@pytest.fixture(scope="module")
def target(checkpoints):
    return checkpoints.target("qwen3")


@pytest.fixture(scope="module")
def moe(checkpoints):
    return checkpoints.target("qwen3_moe")


@pytest.fixture(scope="module")
def engine(moe):
    """Its worker loads the other models too, and only an MoE's has the groups for any."""
    with Engine(moe, enforce_eager=True, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture
def complaint(engine):
    return lambda *args, **options: complaints(engine, loading(*args, **options))[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "name"),
    [("qwen3", DOWN), ("qwen3", KEYS), ("qwen3", "lm_head.weight"), ("qwen3_moe", EXPERT)],
)
def test_a_missing_tensor(checkpoints, complaint, tmp_path, kind, name, backend):
    folder = damaged(checkpoints.target(kind), tmp_path, without=name)
    expected = f"The checkpoint {folder} does not fit the model. It lacks {name}."
    assert complaint(folder, model_impl=backend) == expected


def test_a_shard_that_every_layer_lacks(complaint, target, tmp_path):
    said = complaint(damaged(target, tmp_path, without=".up_proj"))
    assert f"part of {LAYER}mlp.gate_up_proj.weight (it has {LAYER}mlp.gate_proj.weight)" in said


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("qwen3", BIAS, [128]),
        ("qwen3", f"{LAYER}self_attn.sinks", [4]),
        ("qwen3", DOWN, [128, 256]),
        ("qwen3", KEYS, [64, 128]),
        ("qwen3_moe", f"{LAYER}mlp.experts.4.up_proj.weight", [64, 128]),
    ],
)
def test_a_tensor_without_a_place(checkpoints, complaint, tmp_path, kind, name, shape, backend):
    folder = damaged(checkpoints.target(kind), tmp_path, extra={name: torch.ones(shape)})
    assert name in complaint(folder, model_impl=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_known_leftovers(checkpoints, complaint, tmp_path, backend):
    tied = checkpoints.target("qwen3", tie_word_embeddings=True, num_nextn_predict_layers=1)
    names = [f"{LAYER}self_attn.rotary_emb.inv_freq", "model.layers.3.eh_proj.weight"]
    names += ["mtp.fc.weight", "model.visual.blocks.0.norm1.weight"]
    extra = {name: torch.ones(4) for name in names} | {BIAS: torch.zeros(128)}
    extra["lm_head.weight"] = tensors_of(tied)["model.embed_tokens.weight"]
    assert complaint(tied, model_impl=backend) == ""
    assert complaint(damaged(tied, tmp_path, extra=extra), model_impl=backend) == ""


@pytest.mark.parametrize(
    ("kind", "without", "named"),
    [
        ("dflash", "layers.1.", "layers.1.mlp.down_proj.weight"),
        ("dspark", "layers.1.", "layers.1.mlp.down_proj.weight"),
        ("eagle3", "v_proj", "part of model.layers.0.self_attn.qkv_proj.weight"),
        ("eagle3-reduced", "lm_head", "lm_head.weight"),
        ("dspark-reduced", "d2t", "draft_id_to_target_id"),
    ],
)
def test_a_draft(checkpoints, complaint, target, tmp_path, kind, without, named):
    speculation = checkpoints.speculation(kind, target)
    assert complaint(target, speculative_config=speculation) == ""
    speculation["model"] = damaged(speculation["model"], tmp_path, without=without)
    assert named in complaint(target, speculative_config=speculation)


@pytest.mark.parametrize("name", ["layers.0.mlp.down_proj.bias", "fc.weight"])
def test_a_drafts_tensor_without_a_place(checkpoints, complaint, target, tmp_path, name):
    speculation = checkpoints.speculation("dflash", target)
    speculation["model"] = damaged(speculation["model"], tmp_path, extra={name: torch.ones(128)})
    assert name in complaint(target, speculative_config=speculation)


@pytest.mark.parametrize("length", [0, 20, 100_000], ids=["empty", "in the header", "in the data"])
def test_a_truncated_file(checkpoints, complaint, tmp_path, length):
    tied = checkpoints.target("qwen3", tie_word_embeddings=True)  # vLLM reads its header early.
    folder = damaged(tied, tmp_path)
    os.truncate(f"{folder}/model.safetensors", length)
    assert f"{folder}/model.safetensors is cut short" in complaint(folder)


def test_dummy_weights_need_no_tensors(complaint, target, tmp_path):
    assert complaint(edit_config(target, tmp_path), load_format="dummy") == ""


def reloading(folder):
    return lambda worker: worker.reload_weights(weights_path=folder)


def updating(tensors, **options):
    return lambda worker: worker.reload_weights(iter(tensors.items()), **options)


def assert_reloads_are_checked(engine, checkpoints, target, prompts, root):
    for name in (OUTPUT, KEYS):
        (said,) = complaints(engine, reloading(damaged(target, root, without=name)))
        assert f"It lacks {name}. Some weights have already changed" in said
    (said,) = complaints(engine, updating(tensors_of(target) | {BIAS: torch.ones(128)}))
    assert f"The update does not fit the model. The model has no place for {BIAS}." in said
    assert complaints(engine, reloading(target)) == [""]
    assert_greedy(checkpoints.models[target], prompts[:2], engine.tokens(prompts[:2]), EXACT)


def test_reloads(engine, checkpoints, moe, prompts, tmp_path):
    assert_reloads_are_checked(engine, checkpoints, moe, prompts, tmp_path)
    in_place = updating({OUTPUT: tensors_of(moe)[OUTPUT]}, is_checkpoint_format=False)
    assert complaints(engine, in_place) == [""]


@pytest.mark.nightly
@pytest.mark.parametrize("backend", ["vllm", "transformers"])
def test_layerwise_reloads_of_a_tied_model(checkpoints, prompts, tmp_path, backend):
    target = checkpoints.target("qwen3", tie_word_embeddings=True)
    env, tensors = {"VLLM_RELOAD_MODE": "layerwise"}, tensors_of(target)
    with Engine(target, env, enforce_eager=True, model_impl=backend) as engine:
        assert complaints(engine, updating({DOWN: tensors[DOWN]})) == [""]
        # vLLM would fill the rest of the layer with zeros.
        assert "part of" in complaints(engine, updating({KEYS: tensors[KEYS]}))[0]
        assert_reloads_are_checked(engine, checkpoints, target, prompts, tmp_path)


def test_a_tied_models_head_of_its_own(checkpoints, engine, tmp_path):
    tied = checkpoints.target("qwen3", tie_word_embeddings=True)
    tensors = tensors_of(tied) | {"lm_head.weight": torch.ones(320, 128)}
    folder = damaged(tied, tmp_path)
    os.remove(f"{folder}/model.safetensors")
    torch.save(tensors, f"{folder}/pytorch_model.bin")  # vLLM unties only for safetensors.
    assert "no place for lm_head.weight" in complaints(engine, loading(folder))[0]


@pytest.mark.nightly
def test_every_rank(checkpoints, tmp_path):
    target = checkpoints.target("qwen3_moe")
    no_keys, no_expert = (damaged(target, tmp_path, without=name) for name in (KEYS, EXPERT))
    split = dict(enable_expert_parallel=True)
    with Engine(target, enforce_eager=True, tensor_parallel_size=2, **split) as engine:

        def naming(name, action):
            return [said and name in said for said in complaints(engine, action)]

        assert naming(KEYS, loading(no_keys)) == [True, True]
        assert naming(EXPERT, loading(no_expert)) == [True, True]
        assert naming(EXPERT, loading(no_expert, **split)) == ["", True]
        assert naming(EXPERT, reloading(no_expert)) == ["", True]
        assert complaints(engine, reloading(target)) == ["", ""]
        filtered = loading(target, enable_ep_weight_filter=True, **split)
        assert complaints(engine, filtered) == ["", ""]


@pytest.mark.nightly
def test_start_up_ends(target, tmp_path):
    with pytest.raises(RuntimeError, match=f"It lacks {DOWN}"):
        Engine(damaged(target, tmp_path, without=DOWN))
