from setuptools import setup

setup(
    entry_points={
        "vllm.platform_plugins": ["ascend = vllm_ascend:register_platform"],
        "vllm.general_plugins": ["ascend = vllm_ascend:register_plugin"],
        "vllm.stat_logger_plugins": ["ascend_metrics = vllm_ascend.metrics:AscendStatLogger"],
        "console_scripts": ["vllm-ascend = vllm_ascend.cli.main:main"],
    }
)
