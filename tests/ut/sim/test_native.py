from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_ascend.sim import native


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A small stand-in for device.cpp, which takes twenty seconds to compile."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setattr(native, "SOURCE", tmp_path / "device.cpp")
    native.SOURCE.write_text("int answer() { return 42; }")
    return native.SOURCE


def test_builders_that_start_together_share_one_build(source, capsys):
    with ThreadPoolExecutor(4) as pool:
        libraries = set(pool.map(lambda _: native.build(), range(4)))
    assert len(libraries) == 1 and libraries.pop().read_bytes().startswith(b"\x7fELF")
    assert capsys.readouterr().err.count("Building") == 1


def test_a_changed_source_is_built_again(source):
    first = native.build()
    source.write_text("int answer() { return 43; }")
    assert native.build() != first


def test_a_failed_build_leaves_nothing_to_load(source):
    source.write_text("not C++")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="could not compile"):
            native.build()


def test_no_compiler(source, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="needs a C\\+\\+ compiler.*Install g\\+\\+"):
        native.build()
