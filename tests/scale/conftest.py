import socket
import threading
import uuid

import pytest
import s3fs
from moto.server import ThreadedMotoServer


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """Nothing here may look for a cloud or report to one. A proxy on loopback sees any attempt."""
    home, attempts = tmp_path_factory.mktemp("home"), []
    proxy = socket.create_server(("127.0.0.1", 0))

    def refuse():
        while True:
            with proxy.accept()[0] as connection:
                attempts.append(connection.recv(200))

    threading.Thread(target=refuse, daemon=True).start()
    address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "HOME": str(home),
            "http_proxy": address,
            "https_proxy": address,
            "no_proxy": "127.0.0.1,localhost",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }.items():
            patch.setenv(name, value)
        yield
    assert attempts == []


@pytest.fixture(scope="module")
def files():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(use_listings_cache=False)
    server.stop()


@pytest.fixture
def bucket(files):
    files.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"
