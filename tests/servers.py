"""Servers that tests start on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

from forked import wait_until

MINIO = shutil.which("minio", path=Path(__file__).parent.parent / "target/minio/bin") or shutil.which("minio")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(*command):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.kill()
        process.wait()


class S3Server:
    """A MinIO with the bucket `traces`. It can be killed and started again, and keeps its objects."""

    KEY, SECRET = "marey-tests", "a-secret-of-the-tests"

    def __init__(self, folder):
        self._folder, self._address, self._process = folder, f"127.0.0.1:{free_port()}", None
        (folder / "data/traces").mkdir(parents=True)
        self.url = f"http://{self._address}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        settings = {"MINIO_ROOT_USER": self.KEY, "MINIO_ROOT_PASSWORD": self.SECRET, "MINIO_CI_CD": "on"}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        settings |= {"MINIO_PROMETHEUS_AUTH_TYPE": "public", "HOME": str(self._folder), "PATH": os.environ["PATH"]}
        words = [MINIO, "server", "--quiet", "--address", self._address, self._folder / "data"]
        self._process = subprocess.Popen(words, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: self.get("/minio/health/cluster") is not None)

    def get(self, path):
        with contextlib.suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(self.url + path, timeout=5) as answer:
                return answer.read().decode()

    def kill(self):
        self._process.kill()
        self._process.wait()
