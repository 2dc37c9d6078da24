"""The order of a launch's programs, and the race detector, on kernels with planted faults."""

import itertools
import random
import re

import pytest
import torch
import triton
import triton.language as tl

LOAD, STORE, ADD, SKIP = range(4)


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).to("npu")


@pytest.fixture
def detector(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_SIM_RACES", "1")


def take_ticket(counter_ptr, tickets_ptr):
    row = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    number = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(tickets_ptr + number, tl.atomic_add(counter_ptr, 1))


def orders(launches):
    """The place of each program in successive launches of a new kernel."""
    kernel = triton.jit(take_ticket)
    tickets = integers([[-1] * 24] * launches)
    for row in tickets:
        kernel[(4, 3, 2)](integers([0]), row)
    return tickets.tolist()


def test_programs_run_once_each_in_an_order_that_is_new_and_repeatable():
    seen = orders(8)
    in_order = list(range(24))
    assert all(sorted(order) == in_order and order != in_order for order in seen)
    assert len(set(map(tuple, seen))) == 8
    assert orders(8) == seen


def test_each_replay_of_a_graph_has_another_order():
    counter = integers([0])
    tickets = integers([0] * 24)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        counter.zero_()
        triton.jit(take_ticket)[(24,)](counter, tickets)
    graph.replay()
    first = tickets.tolist()
    graph.replay()
    assert tickets.tolist() != first


@triton.jit
def running_sum(sums_ptr):
    """The fault: each program counts on its predecessor having run."""
    row = tl.program_id(0)
    tl.store(sums_ptr + row + 1, tl.load(sums_ptr + row) + 1)


@pytest.mark.parametrize("setting", ["", "0"])
def test_a_kernel_that_needs_its_programs_in_order_goes_wrong(monkeypatch, setting):
    monkeypatch.setenv("VLLM_ASCEND_SIM_RACES", setting)
    sums = integers([0] * 17)
    running_sum[(16,)](sums)
    assert sums.tolist() != list(range(17))


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_SIM_RACES", "on")
    with pytest.raises(ValueError, match="Set it to 1 or 0"):
        running_sum[(2,)](integers([0] * 3))


def test_a_race_is_found_in_a_replay(detector):
    sums = integers([0] * 3)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        running_sum[(2,)](sums)
    with pytest.raises(RuntimeError, match=r"running_sum has a race at sums_ptr \+ 1:"):
        graph.replay()


@triton.jit
def number_rows(unused_ptr, out_ptr, width, BLOCK: tl.constexpr):
    """The fault: the last row but one of a 2 by 3 grid is stored one element too wide."""
    row = tl.program_id(1) * 2 + tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    tl.store(out_ptr + row * width + columns, row + 1, mask=columns < width + (row == 4))


def test_the_error_names_the_kernel_the_argument_the_offset_and_both_programs(detector):
    out = torch.zeros(100, dtype=torch.bfloat16, device="npu")
    with pytest.raises(RuntimeError, match=r"number_rows has a race at out_ptr \+ 50:") as error:
        number_rows[(2, 3)](integers([0]), out[8:], 10, 16)
    programs = re.findall(r"program (\(.*?\)) stores a new value", str(error.value))
    assert sorted(programs) == ["(0, 2, 0)", "(1, 2, 0)"]
    number_rows[(2, 2)](integers([0]), out, 10, 16)  # The failed launch is forgotten.


@triton.jit
def store_through_table(table_ptr):
    target = tl.load(table_ptr).to(tl.pointer_type(tl.int32))
    tl.store(target + 3, tl.program_id(0) + 1)


def test_a_race_behind_a_table_of_addresses(detector):
    target = integers([0] * 4)
    with pytest.raises(RuntimeError, match="at byte 12 of an allocation"):
        store_through_table[(2,)](integers([target.data_ptr()], torch.int64))


@triton.jit
def store_word_and_load_byte(words_ptr, bytes_ptr, out_ptr, at):
    if tl.program_id(0) == 0:
        tl.store(words_ptr + 1, -1)
    else:
        tl.store(out_ptr, tl.load(bytes_ptr + at))


def test_one_shared_byte_is_a_race_and_its_neighbour_is_none(detector):
    def launch(at):
        words = integers([0, 0, 0])
        store_word_and_load_byte[(2,)](words, words.view(torch.int8), integers([0]), at)

    launch(3)
    launch(8)
    with pytest.raises(RuntimeError, match=r"words_ptr \+ 1, which is also bytes_ptr \+ 7:"):
        launch(7)


@triton.jit(do_not_specialize=["steps"])
def follow_script(memory_ptr, script_ptr, out_ptr, steps):
    """Each step of a program's script is an action, a range of memory and a value."""
    lanes = tl.arange(0, 8)
    total = 0
    for index in range(steps):
        step = script_ptr + (tl.program_id(0) * steps + index) * 4
        action = tl.load(step)
        value = tl.load(step + 3)
        mask = (lanes >= tl.load(step + 1)) & (lanes < tl.load(step + 2))
        total += tl.sum(tl.load(memory_ptr + lanes, mask=mask & (action == 0), other=0))
        tl.store(memory_ptr + lanes, value, mask=mask & (action == 1))
        tl.atomic_add(memory_ptr + lanes, value, mask=mask & (action == 2))
    tl.store(out_ptr + tl.program_id(0), total)


def is_race(scripts):
    steps = max(map(len, scripts))
    padded = [script + [(SKIP, 0, 0, 0)] * (steps - len(script)) for script in scripts]
    try:
        memory = integers([0] * 8)
        out = integers([0] * len(scripts))
        follow_script[(len(scripts),)](memory, integers(padded), out, steps)
    except RuntimeError as error:
        assert "has a race at memory_ptr" in str(error)
        return True
    return False


# Memory starts as zeros. Each case gives two programs' actions and values, on the same elements.
CASES = {
    "two loads": ([(LOAD, 0)], [(LOAD, 0)], False),
    "a load and a store": ([(LOAD, 0)], [(STORE, 1)], True),
    "a load and a store of the old value": ([(LOAD, 0)], [(STORE, 0)], False),
    "stores of two values": ([(STORE, 1)], [(STORE, 2)], True),
    "stores of one value": ([(STORE, 1)], [(STORE, 1)], False),
    "a store that undoes the other": ([(STORE, 1)], [(STORE, 0)], True),
    "stores of one value, and a load": ([(LOAD, 0), (STORE, 1)], [(STORE, 1)], True),
    "a load and a change that is taken back": ([(LOAD, 0)], [(STORE, 1), (STORE, 0)], True),
    "two atomics": ([(ADD, 1)], [(ADD, 2)], False),
    "an atomic and a load": ([(ADD, 1)], [(LOAD, 0)], True),
    "an atomic and a store of the old value": ([(ADD, 1)], [(STORE, 0)], True),
    "one program alone": ([(LOAD, 0), (STORE, 1), (ADD, 1), (LOAD, 0)], [], False),
}


@pytest.mark.parametrize(("first", "second", "expected"), CASES.values(), ids=CASES)
def test_what_counts_as_a_race_in_either_order(detector, first, second, expected):
    scripts = [[(action, 2, 5, value) for action, value in each] for each in (first, second)]
    assert {is_race(scripts) for _ in range(12)} == {expected}


def races_at(scripts, element):
    """The rule, from the scripts alone. Memory starts as zeros, and no value is negative."""
    accesses = [
        (program, action, value)
        for program, script in enumerate(scripts)
        for action, start, end, value in script
        if start <= element < end
    ]
    programs = {program for program, _, _ in accesses}
    actions = {action for _, action, _ in accesses}
    written = {value for _, action, value in accesses if action != LOAD}
    harmless = written <= {0} or actions == {ADD} or (actions == {STORE} and len(written) == 1)
    return len(programs) > 1 and not harmless


def test_overlapping_ranges_against_the_rule_for_each_element(detector):
    generator = random.Random(0)
    verdicts = []

    def step():
        start = generator.randrange(8)
        action = generator.choice([LOAD, STORE, ADD, SKIP])
        end = start if action == SKIP else start + generator.randint(1, 4)
        return action, start, end, generator.choice([0, 0, 1, 2])

    for programs, steps, _ in itertools.product((2, 3, 4), (1, 2, 3), range(100)):
        scripts = [[step() for _ in range(steps)] for _ in range(programs)]
        verdicts.append(any(races_at(scripts, element) for element in range(8)))
        assert is_race(scripts) == verdicts[-1], scripts
    assert 0.25 < sum(verdicts) / len(verdicts) < 0.75
