import pytest
import torch


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def device(request):
    """Each of symfuse's. The tensors that a test makes are on the matching one of PyTorch's."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield request.param
