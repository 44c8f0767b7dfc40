import matplotlib
import pytest
import torch

import d2l_parallel as dp

matplotlib.use("agg")


def pytest_collection_modifyitems(items):
    if not dp.num_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def names_for_doctests(doctest_namespace):
    doctest_namespace.update(dp=dp, torch=torch)
