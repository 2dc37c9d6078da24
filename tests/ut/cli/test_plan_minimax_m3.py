"""The manual's commands for MiniMax-M3 and M3.1, at their published sizes, through `plan`."""

import json
import math
import re

import pytest

from tests.support import minimax_m3, quantised
from tests.support.checkpoints import edit_config
from tests.support.manual import serve_commands
from tests.support.marks import nightly
from tests.support.planning import run_plan

COMMANDS = serve_commands("MiniMax-M3 and M3.1")
TEXT = minimax_m3.TEXT | minimax_m3.PUBLISHED
# The bytes of a routed expert's weight, and of another matrix in a layer but the indexer's.
# ModelSlim's W8A8 leaves those that project down in bf16.
ITEM_SIZES = {
    "MiniMaxAI/MiniMax-M3": (2, 2),
    "MiniMax-M3-w8a8": (1, 1),
    "MiniMaxAI/MiniMax-M3.1-Flash": (1, 2),
    "MiniMax-M3.1-Flash-W4A8": (0.5, 1),
}


def write(folder, name):
    """Returns the shapes of the tensors that its command loads."""
    is_m31 = "M3.1" in name
    dense_layers = 0 if is_m31 else 3
    vision = minimax_m3.PUBLISHED_VISION
    minimax_m3.write_config(folder, 16, dense_layers, vision=vision, **minimax_m3.PUBLISHED)
    minimax_m3.save_processor(folder)
    shapes = minimax_m3.shapes_of(TEXT, dense_layers)
    if "--language-model-only" not in COMMANDS[name]:
        shapes |= minimax_m3.tower_shapes(vision, TEXT["hidden_size"])
    if is_m31:
        minimax_m3.write_draft_config(folder, **minimax_m3.PUBLISHED_DRAFT)
        edit_config(folder, folder, quantization_config=minimax_m3.MXFP8_AND_NVFP4.config)
    if "/" not in name:
        described = {"version": "1.0.0"}
        for tensor in shapes:
            kind = minimax_m3.type_of(tensor, minimax_m3.W4A8 if is_m31 else minimax_m3.W8A8)
            described[tensor] = kind
            if kind != "FLOAT":
                described[f"{tensor}_scale"] = kind
        (folder / quantised.DESCRIPTION).write_text(json.dumps(described))
    return shapes


def gib_of_a_rank(shapes, name, tp_size, dp_size):
    """By hand. The rotary table has 64 values for each position."""
    routed_size, other_size = ITEM_SIZES[name]
    total = TEXT["max_position_embeddings"] * 64 * 2
    for tensor, shape in shapes.items():
        size = math.prod(shape)
        is_float_down_proj = "down_proj" in tensor and name.endswith("w8a8")
        if is_float_down_proj or re.search(minimax_m3.TOWER_TENSORS, tensor):
            total += size * 2 / tp_size
        elif ".experts." in tensor:
            total += size * routed_size / (tp_size * dp_size)
        elif re.search("norm|index_", tensor):
            total += size * 2
        elif re.search(r"gate\.|bias", tensor):
            total += size * 4
        elif re.search("[kv]_proj", tensor):
            total += size * other_size / TEXT["num_key_value_heads"]
        else:
            total += size * (other_size if ".layers." in tensor else 2) / tp_size
    return total / 2**30


def plan(folder, flags):
    facts = run_plan(folder, *flags)
    assert isinstance(facts, dict), facts
    print(facts["memory"], facts["limits"])
    return facts


@pytest.mark.parametrize("name", [name if "W4A8" in name else nightly(name) for name in COMMANDS])
def test_the_command_fits_and_its_weights_add_up(tmp_path, name):
    shapes, flags = write(tmp_path, name), COMMANDS[name]
    facts = plan(tmp_path, flags)
    sizes = [int(flags[flags.index(flag) + 1]) if flag in flags else 1 for flag in ("-tp", "-dp")]
    expected = gib_of_a_rank(shapes, name, *sizes)
    assert facts["memory"]["weights_gib"] == pytest.approx(expected, rel=0.01)
    assert not facts["limits"]


@pytest.mark.nightly
def test_a_steps_memory_does_not_grow_with_the_longest_context(tmp_path):
    """Only the runner's record of each request's tokens does, by four bytes for each."""
    name = "MiniMaxAI/MiniMax-M3.1-Flash"
    write(tmp_path, name)
    flags = [*COMMANDS[name], "--max-num-seqs", 32, "--max-model-len"]
    short, long = (plan(tmp_path, [*flags, length])["memory"] for length in (16384, 163840))
    histories = 4 * 32 * (163840 - 16384) / 2**30
    assert long["activations_gib"] - histories == pytest.approx(short["activations_gib"], abs=0.002)
    assert long["graphs_gib"] == short["graphs_gib"]
