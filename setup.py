from setuptools import setup

setup(
    entry_points={
        "vllm.platform_plugins": ["ascend = vllm_ascend:register_platform"],
        "vllm.general_plugins": ["ascend = vllm_ascend:register_plugin"],
        "console_scripts": ["vllm-ascend = vllm_ascend.cli.main:main"],
    }
)
