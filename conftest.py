from pathlib import Path

import matplotlib
import pytest
import torch

import d2l_parallel as dp

matplotlib.use("agg")


def pytest_configure(config):
    """Make plain `pytest --nbval` strict about the right things, from any folder."""
    option = config.option
    if getattr(option, "nbval", False):
        option.nbval_sanitize_with = option.nbval_sanitize_with or str(
            Path(__file__).with_name("nbval.cfg")
        )
        option.nbval_current_env = not option.nbval_kernel_name
        option.nbval_cell_timeout = min(option.nbval_cell_timeout, 300)


def pytest_collection_modifyitems(items):
    if not dp.num_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def names_for_doctests(doctest_namespace):
    doctest_namespace.update(dp=dp, torch=torch)
