import pytest
import torch


def pytest_configure(config):
    # Many tests loop on purpose. Those that must not, or that test the warning, turn it on again.
    config.addinivalue_line("filterwarnings", "ignore:.* runs in a loop over its members")


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
