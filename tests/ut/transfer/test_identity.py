"""Which servers' caches mean the same."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support import inkling
from vllm_ascend.transfer.identity import describe


def differences(first, second):
    first, second = describe(first), describe(second)
    return {key for key in first | second if first.get(key) != second.get(key)}


def copy_of(folder, destination, change=lambda weights: None):
    """In two files, where the original has one."""
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(f"{folder}/model.safetensors")
    change(weights)
    names = sorted(weights)
    for part in range(2):
        save_file({n: weights[n] for n in names[part::2]}, destination / f"{part}.safetensors")
    return str(destination)


def test_folders_sizes_and_limits_do_not_count(configure, checkpoints, target, tmp_path):
    first = configure(target, speculative_config=checkpoints.speculation("dflash", target))
    second = configure(
        copy_of(target, tmp_path / "copy"),
        speculative_config=checkpoints.speculation("dflash", target, tokens=2),
        tensor_parallel_size=2,
        max_model_len=300,
        max_num_seqs=3,
        kv_cache_dtype="bfloat16",
    )
    assert differences(first, second) == set()
    ngram = configure(target, speculative_config=checkpoints.speculation("ngram", target))
    assert differences(configure(target), ngram) == set()


def test_a_fine_tune_of_one_tensor_differs(configure, target, tmp_path):
    def tune(weights):
        weights["model.layers.1.self_attn.v_proj.weight"] *= 1.01

    tuned = configure(copy_of(target, tmp_path / "tuned", tune))
    assert differences(configure(target), tuned) == {"model's weights"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(dtype="float16"), {"model's dtype", "KV cache's dtype"}),
        (
            dict(hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
            {"model's rope_parameters.rope_theta"},
        ),
        (dict(load_format="dummy"), {"model's weights"}),
    ],
)
def test_flags_that_change_the_keys(configure, target, options, expected):
    assert differences(configure(target), configure(target, **options)) == expected


def test_drafts(configure, checkpoints, target):
    def with_draft(kind):
        return configure(target, speculative_config=checkpoints.speculation(kind, target))

    assert "draft" in differences(configure(target), with_draft("dflash"))
    assert "draft's sliding_window" in differences(
        with_draft("dflash"), with_draft("dflash-window")
    )


def test_mtp_with_several_modules_needs_the_same_number_of_them(configure, checkpoints):
    def with_tokens(count):
        speculation = {"method": "mtp", "num_speculative_tokens": count}
        return configure(target, speculative_config=speculation, language_model_only=True)

    target = inkling.write(checkpoints)
    assert differences(with_tokens(2), with_tokens(3)) == {"number of draft tokens"}
