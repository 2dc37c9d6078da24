import os
from unittest import mock

import pytest
import torch

from tests.support.checkpoints import edit_config


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def target(checkpoints):
    return checkpoints.target("qwen3")


@pytest.fixture(scope="session")
def deep_target(target, tmp_path_factory):
    """64 layers, as Qwen3-32B has, and no weights: whatever reads it must not need them."""
    layers = dict(num_hidden_layers=64, layer_types=["full_attention"] * 64)
    return edit_config(target, tmp_path_factory.mktemp("deep"), **layers)


@pytest.fixture(scope="session")
def configure():
    """Builds the configuration as `vllm serve` does."""
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    def configure(model, **options):
        arguments = EngineArgs(model=model, **{"dtype": "bfloat16"} | options)
        return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)

    return configure


@pytest.fixture(autouse=True)
def own_environment():
    """Commands and defaults set variables, which a later test's servers would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def every_setting(configure, checkpoints):
    """Those of a model that takes images, beside a draft, a connector and adapters."""
    from tests.support import media
    from vllm_ascend.deployment.settings.review import settings_of

    speculation = {"method": "ngram", "num_speculative_tokens": 2}
    transfer = {"kv_connector": "MooncakeConnector", "kv_role": "kv_both"}
    config = configure(
        media.write(checkpoints),
        speculative_config=speculation,
        kv_transfer_config=transfer,
        enable_lora=True,
    )
    return list(settings_of(config))
