"""Each usual mistake, laid out on disk as pip and the vendor's installers would leave it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_ascend

# Without site-packages, so that the environment is only what the test has made.
SCRIPT = """
import json, pathlib, sys, vllm_ascend
from vllm_ascend.cli.check import installation
vllm_ascend.DRIVER_NODE = pathlib.Path(sys.argv[1], "davinci_manager")
installation.DRIVER = pathlib.Path(sys.argv[1], "driver")
print(json.dumps([installation.versions(), [[f.name, f.detail] for f in installation.mistakes()]]))
"""
NEEDS_CXX20 = "#if __cplusplus < 202002L\n#error C++20 is required\n#endif\n"


class Machine:
    """A correct installation, of empty files."""

    def __init__(self, root):
        self.root = root
        (root / "vllm_ascend").symlink_to(Path(vllm_ascend.__file__).parent)
        self.env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(root),
            "ASCEND_HOME_PATH": f"{root}/cann",
            "LD_LIBRARY_PATH": f"/lib:{root}/cann/lib64",
        }
        self.write("davinci_manager", "cann/lib64/libhccl.so")
        self.write("driver/version.info", text="Version=25.5.1\nascendhal_version=7.35\n")
        self.write("cann/aarch64-linux/ascend_toolkit_install.info", text="x=y\nversion=9.2.1\n")
        self.install("torch", "2.14.0+cpu", "torch/__init__.py")
        self.write("torch/include/ATen/ATen.h", text=NEEDS_CXX20)
        self.install("torch_npu", "2.14.0.post1")
        self.install("vllm", "0.36.0+empty")
        self.install("triton", "3.6.0", "triton/__init__.py")
        self.install("triton_ascend", "3.6.0.post4", "triton/__init__.py")

    def write(self, *files, text=""):
        for file in files:
            (self.root / file).parent.mkdir(parents=True, exist_ok=True)
            (self.root / file).write_text(text)

    def install(self, name, version, *files):
        text = f"raise ImportError('{name}')"
        self.write(*files, text=text)
        self.write(f"{name}.dist-info/METADATA", text=f"Name: {name}\nVersion: {version}\n")
        record = "".join(f"{file},,{len(text)}\n" for file in files)
        self.write(f"{name}.dist-info/RECORD", text=record)

    def run(self, *arguments):
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(command, env=self.env, cwd=self.root, capture_output=True, text=True)

    def examine(self):
        return json.loads(self.run("-c", SCRIPT, self.root).stdout)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_correct_installation_has_versions_and_no_mistakes(machine):
    machine.env["ASCEND_RT_VISIBLE_DEVICES"] = "2,10"
    versions, mistakes = machine.examine()
    assert mistakes == []
    assert (versions["Driver"], versions["CANN"]) == ("25.5.1", "9.2.1")
    assert (versions["torch"], versions["triton-ascend"]) == ("2.14.0+cpu", "3.6.0.post4")


def setting(name, value):
    return lambda machine: machine.env.update({name: value})


def compiler(script):
    def spoil(machine):
        machine.write("cxx", text=f"#!/bin/sh\n{script}")
        (machine.root / "cxx").chmod(0o755)
        machine.env["CC"] = str(machine.root / "cxx")

    return spoil


@pytest.mark.parametrize(
    ("spoil", "problem", "fix"),
    [
        (lambda m: m.write("torch/lib/libtorch_cuda.so"), "CUDA build", "torch==2.14.0+cpu"),
        (lambda m: m.install("triton", "3.8.0", "triton/__init__.py"), "Stock Triton", "uninstall"),
        (lambda m: os.remove(m.root / "triton/__init__.py"), "triton-ascend is not", "uninstall"),
        (lambda m: m.install("vllm_ascend", "0.35.0"), "official", "pip uninstall vllm-ascend "),
        (lambda m: m.install("vllm", "0.37.0"), "vllm is 0.37.0", "needs 0.36.x"),
        (lambda m: m.install("torch_npu", "2.13.0"), "torch_npu is 2.13.0", "install.sh"),
        (lambda m: os.remove(m.root / "davinci_manager"), "No Ascend card", "--device"),
        (lambda m: m.env.pop("ASCEND_HOME_PATH"), "CANN's environment", "set_env.sh"),
        (setting("LD_LIBRARY_PATH", "/lib"), "CANN's environment", "set_env.sh"),
        (setting("ASCEND_RT_VISIBLE_DEVICES", "10,2"), "'10,2'", "DEVICES=2,10`"),
        (setting("ASCEND_RT_VISIBLE_DEVICES", "0, 1"), "'0, 1'", "DEVICES=0,1`"),
        (setting("ASCEND_RT_VISIBLE_DEVICES", "$(id)"), "'$(id)'", "DEVICES=0`"),
        (setting("ASCEND_RT_VISIBLE_DEVICES", ""), "is ''", "DEVICES=0`"),
        (lambda m: m.install("triton_ascend", "3.6.0.post2"), "post4 or later", "install.sh"),
        (setting("CC", "absent++"), "cannot build its launchers", "absent++: not found"),
        (compiler('exec c++ "$@" -std=c++17'), "cannot build its launchers", "C++20 is required"),
        (compiler("exec c++ -fsyntax-only -xc++ -"), "cannot build its launchers", "python3-dev"),
        (setting("TASK_QUEUE_ENABLE", "2"), "rules out ACL graphs", "unset TASK_QUEUE_ENABLE"),
    ],
)
def test_a_mistake_is_named_with_its_fix(machine, spoil, problem, fix):
    spoil(machine)
    ((name, detail),) = machine.examine()[1]
    assert problem in name and fix in detail


def test_the_command_reports_when_nothing_can_be_imported(machine):
    machine.install("torch_npu", "2.7.1")
    ran = machine.run("-c", "from vllm_ascend.cli.main import main; main()", "check")
    assert ran.returncode == 1 and not ran.stderr
    assert "FAIL  torch_npu is 2.7.1, and the plugin needs 2.14.0" in ran.stdout
