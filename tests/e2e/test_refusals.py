"""What only a model's layers show is refused once they are built. These folders hold no weights."""

import pytest
from transformers import AutoConfig

from tests.support.checkpoints import SHAPE
from tests.support.engine import Engine

NIGHTLY = pytest.mark.nightly


@pytest.mark.parametrize(
    ("kind", "architecture", "options", "causes"),
    [
        (
            *("gpt_oss", "GptOssForCausalLM", {"num_local_experts": 4}),
            ["attention sinks", "swigluoai experts", "expert biases"],
        ),
        pytest.param("gemma2", "Gemma2ForCausalLM", {}, ["a soft cap"], marks=NIGHTLY),
        pytest.param(
            *(
                "glm4_moe",
                "Glm4MoeForCausalLM",
                {"n_routed_experts": 8, "n_group": 4, "norm_topk_prob": False},
            ),
            ["not normalised", "fewer than 3 experts in a group"],
            marks=NIGHTLY,
        ),
    ],
)
def test_all_the_causes_at_once(tmp_path, kind, architecture, options, causes):
    shape = SHAPE | options | {"num_hidden_layers": 2, "architectures": [architecture]}
    AutoConfig.for_model(kind, **shape).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="not supported on Ascend: (.*)") as refusal:
        Engine(str(tmp_path), skip_tokenizer_init=True)
    sentence = str(refusal.value).strip().splitlines()[-1]
    assert [cause for cause in causes if cause not in sentence] == []
