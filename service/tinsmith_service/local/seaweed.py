"""SeaweedFS on loopback as an S3 server with one bucket: master, volume server, filer and gateway in one process."""

import json
import shutil
import socket
from contextlib import closing
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .files import write_private
from .program import LOOPBACK, Program, free_port

BUCKET = "tinsmith"
REGION = "us-east-1"

_OPTIONS = {
    "ip": LOOPBACK,
    "ip.bind": LOOPBACK,
    "master.telemetry": "false",
    "dir": "volumes",
    "master.dir": "master",
    # Volumes are files that grow as they are written. With this many, the disk is the only limit.
    "master.volumeSizeLimitMB": 1024,
    "volume.max": 100_000,
    "volume.minFreeSpace": "64MiB",
    "volume.preStopSeconds": 0,
    "filer": "true",
    "filer.localSocket": "filer.sock",
    "s3": "true",
    "s3.config": "identities.json",
    "s3.localSocket": "s3.sock",
    "s3.iam": "false",
    "s3.port.iceberg": 0,
}


class Seaweed(Program):
    def __init__(self, folder: Path, log: Path, access_key: str, secret_key: str, signing_key: str) -> None:
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.{port}": free_port() for part in parts for port in ("port", "port.grpc")}
        self._folder, self._port = folder, ports["s3.port"]
        self.url = f"http://{LOOPBACK}:{self._port}"
        self._access_key, self._secret_key, self._signing_key = access_key, secret_key, signing_key
        command = ["weed", "-logtostderr", "server", *(f"-{k}={v}" for k, v in (_OPTIONS | ports).items())]
        # It would accept the user's own AWS credentials as an administrator's.
        env = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
        super().__init__("SeaweedFS", command, log, env, self._serves, cwd=folder)

    def prepare(self) -> None:
        # The master's state names the ports of the last start, and the volumes tell it all it needs.
        shutil.rmtree(self._folder / "master", ignore_errors=True)
        for folder in (self._folder, self._folder / "master", self._folder / "volumes"):
            folder.mkdir(mode=0o700, exist_ok=True)
        keys = {"accessKey": self._access_key, "secretKey": self._secret_key}
        identity = {"name": "tinsmith", "credentials": [keys], "actions": ["Admin"]}
        # Without these, the filer and the volume server hand every object to anyone who asks over HTTP.
        signed = ("signing", "signing.read", "filer_signing", "filer_signing.read")
        # In its working folder, these take the place of any that the user has for another SeaweedFS.
        files = {
            "identities.json": json.dumps({"identities": [identity]}),
            "security.toml": "".join(
                f'[jwt.{name}]\nkey = "{self._signing_key}"\nexpires_after_seconds = 3600\n' for name in signed
            ),
            "master.toml": "[master.volume_growth]\ncopy_1 = 1\n",
            "filer.toml": '[leveldb2]\nenabled = true\ndir = "filer"\n',
        }
        for name, text in files.items():
            write_private(self._folder / name, text)

    def _serves(self) -> bool:
        """The port opens before the master knows of any volume, so only an object written and read back is proof."""
        try:
            socket.create_connection((LOOPBACK, self._port), timeout=5).close()
        except OSError:
            # Making a client at every poll would take more processor time than the start does.
            return False
        client = boto3.Session(self._access_key, self._secret_key, region_name=REGION).client(
            "s3",
            endpoint_url=self.url,
            config=Config(proxies={}, read_timeout=10, retries={"total_max_attempts": 1}),
        )
        try:
            with closing(client):
                if not client.list_buckets().get("Buckets"):
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
                return client.get_object(Bucket=BUCKET, Key="ready")["Body"].read() == b"ready"
        except (BotoCoreError, ClientError):
            return False
