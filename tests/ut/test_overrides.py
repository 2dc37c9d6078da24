"""A name that vLLM renames would leave our override unused, without a word."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import vllm_ascend
from vllm_ascend.compatibility import SEAMS
from vllm_ascend.graph.stats import StepStat

PACKAGE = Path(vllm_ascend.__file__).parent
# Settings that our classes bring themselves. Any other class attribute must be vLLM's too.
OUR_ATTRIBUTES = {
    "takes_int8_rows",
    "_logprob_limits",
    "_transfer_check",
    "_is_encoder_warm",
    "NAME",
    "IMPL",
    "BUILDER",
}
# The fields and constants of our attention metadata.
OUR_ATTRIBUTES |= {"common", "num_draft_passes", "_draft_pass", "_shared"}
OUR_ATTRIBUTES |= {"links", "balancer"}  # The experts'.
OUR_ATTRIBUTES |= {"prompt_digest", "prompt_digests", "worker_urls", "description", "regions"}
OUR_ATTRIBUTES |= {"cut_token_ids"}
OUR_ATTRIBUTES |= {"long_requests", "long_starts"}
OUR_ATTRIBUTES |= {"query_size", "shares_pages"}  # Those of pooled attention.
# vLLM reads these with getattr, so not every base class has them.
OUR_ATTRIBUTES |= {"supports_non_causal_multi_token_dcp", "requires_raw_input_tokens"}
OUR_ATTRIBUTES |= {"packed_modules_mapping", "hf_to_vllm_mapper"}
OUR_ATTRIBUTES |= {"_keys_to_ignore_on_load_unexpected"}
OUR_ATTRIBUTES |= {"shards", "one_row_each", "schedules", "token_budget"}
OUR_ATTRIBUTES |= {"_skips_race", "_has_raced_in_model_dtype"}  # The verifier's.
OUR_ATTRIBUTES |= {field.name for field in dataclasses.fields(StepStat)}


def subclasses_of_vllm():
    for file in sorted(PACKAGE.rglob("*.py")):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        classes = [n for n in ast.parse(file.read_text()).body if isinstance(n, ast.ClassDef)]
        if "sim" in parts or not any(node.bases for node in classes):
            continue
        module = importlib.import_module(".".join(parts))
        for node in classes:
            ours = getattr(module, node.name)
            if theirs := [base for base in ours.__mro__ if base.__module__.startswith("vllm.")]:
                own_bases = [base for base in ours.__mro__[1:] if is_ours(base)]
                own_names = names_in(own_bases) - names_in(theirs)
                # The base of ours that introduces such a name answers for it.
                node.body = [member for member in node.body if name_of(member) not in own_names]
                yield node, theirs


def is_ours(base):
    return base.__module__.startswith("vllm_ascend.")


def names_in(bases):
    return {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}


def name_of(member):
    if isinstance(member, ast.Assign):
        return ast.unparse(member.targets[0])
    if isinstance(member, ast.AnnAssign):
        return ast.unparse(member.target)
    return getattr(member, "name", None)


def faults(node, bases):
    def inherited(name):
        return name in names_in(bases)

    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name != "__init__":
            marked = "override" in map(ast.unparse, member.decorator_list)
            if marked and not inherited(member.name):
                yield f"vLLM has no {member.name} for {node.name} to override"
            elif inherited(member.name) and not marked:
                yield f"{node.name}.{member.name} overrides vLLM's without @override"
        elif isinstance(member, ast.Assign | ast.AnnAssign) and member.value is not None:
            name = name_of(member)
            if name not in OUR_ATTRIBUTES and not inherited(name):
                yield f"vLLM has no {name} for {node.name} to set"


def test_every_name_that_we_override_is_vllms():
    classes = list(subclasses_of_vllm())
    assert {"AscendModelRunner", "AscendContext", "AscendPlatform"} < {n.name for n, _ in classes}
    assert [fault for node, bases in classes for fault in faults(node, bases)] == []


def test_start_up_checks_each_of_them():
    """Python's own view of our classes, against the list that is made from their text."""
    listed = [line.split()[0].rsplit(".", 1) for line in SEAMS.read_text().splitlines()]
    for node, bases in subclasses_of_vllm():
        owners = {f"{base.__module__}.{base.__name__}" for base in bases}
        marked = {m.name for m in node.body if "override" in map(ast.unparse, decorators(m))}
        assert marked <= {name for owner, name in listed if owner in owners}, node.name


def decorators(member):
    return getattr(member, "decorator_list", [])


@pytest.mark.parametrize(
    ("member", "fault"),
    [
        ("@override\n def renamed(self): ...", "has no renamed"),
        ("renamed = 1", "has no renamed"),
        ("def kept(self): ...", "without @override"),
    ],
)
def test_the_guard_fails(member, fault):
    (node,) = ast.parse(f"class Ours:\n {member}").body
    (found,) = faults(node, [type("Theirs", (), {"kept": None})])
    assert fault in found
