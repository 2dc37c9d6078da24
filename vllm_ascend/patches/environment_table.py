"""Adds our variables, and the official plugin's, to vLLM's table of environment variables.

Cause: vLLM warns of any VLLM_ variable that is not in the table, or fails on it, and passes only
those in the table on to Ray's workers. Remove when a plugin can register its variables.
"""

import functools
import os

from vllm import envs


def apply() -> None:
    for name in os.environ:
        if name.startswith("VLLM_ASCEND_"):
            envs.environment_variables[name] = functools.partial(os.environ.get, name)
