import pytest

from megatron.kernels import native


@pytest.fixture(params=native.instruction_sets())
def each_set(request):
    with native.instruction_set(request.param):
        yield
