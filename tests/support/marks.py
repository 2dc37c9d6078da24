import pytest


def nightly(*values):
    """A case of a parametrised test that only `make nightly` runs."""
    return pytest.param(*values, marks=pytest.mark.nightly)
