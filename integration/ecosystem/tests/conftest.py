import pytest
import torch


def pytest_configure(config):
    # PyG scripts some functions as it is imported.
    config.addinivalue_line("filterwarnings", "ignore:`torch.jit.script` is")


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
