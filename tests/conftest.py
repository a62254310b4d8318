import gc

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """The collector would spend most of its time on the libraries' objects, and on pytest's."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.default_generator.manual_seed(0)  # `torch.manual_seed` formats a traceback each time


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def two_ranks():
    """`two_ranks(function, *args)` runs it on both ranks, and returns their results."""
    pool = ranks.Pool(2)
    yield pool.run
    pool.close()


@pytest.fixture(scope="module")
def four_ranks():
    pool = ranks.Pool(4)
    yield pool.run
    pool.close()


@pytest.fixture(scope="session")
def other_process():
    """`other_process(function, *args)` runs it in a process that shares nothing with this one."""
    pool = ranks.Pool(1)
    yield lambda function, *args: pool.run(function, *args)[0]
    pool.close()
