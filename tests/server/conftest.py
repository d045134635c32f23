import pytest
from serving import serving
from support import EXACT

import lamina


@pytest.fixture(scope="module")
def engine(llama):
    return lamina.load(llama.folder, **EXACT)


@pytest.fixture(scope="module")
def shared_server(engine):
    with serving(engine) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.options.clear()
    shared_server.wait_until_idle()
