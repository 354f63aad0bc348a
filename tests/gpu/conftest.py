import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def hopper(needs_a_gpu):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs an H100 or H200")
