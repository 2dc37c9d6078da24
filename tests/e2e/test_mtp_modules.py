"""Several MTP modules on another family than Inkling, whose attention takes exact lengths."""

import functools
import shutil

import pytest

from tests.support import latent, probe
from tests.support.checkpoints import edit_config
from tests.support.engine import EXACT, Engine, greedy
from tests.support.inkling import after_prompts
from tests.support.mtp_layers import add_mtp_layer, logits_of_modules
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tools.bench.steps import measure

NUM_MODULES = 3


@pytest.mark.nightly
@pytest.mark.parametrize("case", ["v3", "v3.2"])
def test_each_pass_runs_its_own_module(checkpoints, tmp_path, case):
    source = latent.write(checkpoints, case)
    model = checkpoints.models[source]
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    folder = edit_config(source, tmp_path, num_nextn_predict_layers=NUM_MODULES)
    layers = [add_mtp_layer(folder, model, index) for index in range(NUM_MODULES)]
    prompts = random_prompts([1, 122, 300, 17])
    speculation = dict(method="mtp", draft_sample_method="probabilistic")
    graphs = latent.few_graphs("FULL_AND_PIECEWISE")
    with Engine(folder, speculative_config=speculation, **graphs) as engine:
        engine.on_workers(probe.watch_drafts)
        answers = engine.tokens(prompts, greedy(16))
        drafts = after_prompts(engine.drafts(), prompts)
        ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
        if EXACT:
            assert engine.call(measure, 2)["blocking_reads"] == (1 if case == "v3" else 0)
    assert_greedy(model, prompts, answers, EXACT)
    assert captured == planned
    reference = functools.partial(logits_of_modules, layers)
    assert worst_draft_error(reference, model, drafts) < tolerance(EXACT)
    first_alone = functools.partial(logits_of_modules, layers[:1] * NUM_MODULES)
    assert worst_draft_error(first_alone, model, drafts) > 2
