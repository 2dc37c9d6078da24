"""The one table of vLLM kernels that we replace or re-tile."""


def register() -> None:
    """Install the table in vLLM's kernel dispatcher. Later calls do nothing."""
