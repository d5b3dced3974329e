import functools

import pytest

from tests.distributed.conftest import ranks as ranks
from tests.kernels.conftest import _quicker_interpreter  # noqa: F401
from tests.replicas.conftest import cores as cores
from tests.spec_decode.conftest import eager as eager


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tests.compatibility.checkpoints import Checkpoint

    return functools.cache(lambda name: Checkpoint(name, tmp_path_factory.mktemp("checkpoint")))
