"""A real S3 server on loopback. As a program, it runs a command whose BRAID_TEST_BUCKET is on one."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from pathlib import Path

from cluster import free_port, wait_until
from conftest import ROOT, fail_or_skip_download
from s3_proxy import Proxy

ACCESS_KEY = "an-access-key-never-to-show"
SECRET_KEY = "a/secret+key-never-to-show"


@functools.cache
def tools():
    """The folder of scripts/with-s3, whose packages become importable."""
    result = subprocess.run(
        [ROOT / "scripts/with-s3", "printenv", "BRAID_S3_TOOLS"], capture_output=True, text=True
    )
    if result.returncode != 0:
        fail_or_skip_download("the S3 server", result.stderr)
    folder = Path(result.stdout.strip())
    sys.path.append(str(folder / "python"))
    return folder


class Server:
    def __init__(self, folder):
        self.port = free_port()
        url = f"http://127.0.0.1:{self.port}"
        # Nothing of the user's is read, and nothing is asked of any other address.
        self.variables = dict(
            AWS_ENDPOINT_URL=url,
            AWS_ACCESS_KEY_ID=ACCESS_KEY,
            AWS_SECRET_ACCESS_KEY=SECRET_KEY,
            AWS_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=str(folder / "no-config"),
            AWS_SHARED_CREDENTIALS_FILE=str(folder / "no-credentials"),
            no_proxy="127.0.0.1",
        )
        settings = dict(MINIO_ROOT_USER=ACCESS_KEY, MINIO_ROOT_PASSWORD=SECRET_KEY, HOME=str(folder))
        settings |= dict(MINIO_UPDATE="off", MINIO_BROWSER="off", MINIO_CI_CD="1", MINIO_DRIVE_SYNC="off")
        command = [
            tools() / "bin/minio",
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{self.port}",
            folder / "data",
        ]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                env=settings | dict(PATH=os.environ["PATH"]),
                stdout=log,
                stderr=log,
            )

        def is_ready():
            assert self.process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError):
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                return direct.open(f"{url}/minio/health/cluster").status == 200

        import boto3
        from botocore.config import Config

        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        config = Config(proxies={}, request_checksum_calculation="when_required")
        self.client = session.client("s3", endpoint_url=url, config=config)
        wait_until(is_ready, "the S3 server")

    def close(self):
        self.process.kill()
        self.process.wait()


class Bucket:
    def __init__(self, server):
        self.client = server.client
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=self.name)
        self.proxy = Proxy(server.port)

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix):
        for file in folder.rglob("*"):
            if file.is_file():
                self.write(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    def uploads(self):
        """The keys of unfinished multipart uploads. MinIO also lists those of other buckets."""

        def is_here(upload):
            with contextlib.suppress(self.client.exceptions.NoSuchUpload):
                return self.client.list_parts(
                    Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"]
                )

        listed = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [upload["Key"] for upload in listed if is_here(upload)]

    def logged_steps(self, kind):
        """Those of the events of that kind in the history."""
        lines = [line for key in self.keys("run/history/") for line in self.read(key).splitlines()]
        return [event["step"] for event in map(json.loads, lines) if event["event"] == kind]

    def kept(self, folder="run"):
        """The steps that have a manifest."""
        keys = [key.removeprefix(f"{folder}/step-") for key in self.keys(f"{folder}/step-")]
        return [int(key[:8]) for key in keys if key.endswith("/manifest.json")]

    def close(self):
        self.proxy.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Server(Path(name))) as server:
        server.client.create_bucket(Bucket="tests")
        others = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
        sys.exit(
            subprocess.call(
                sys.argv[1:], env=others | server.variables | dict(BRAID_TEST_BUCKET="s3://tests")
            )
        )
