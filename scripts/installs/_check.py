"""From a wheel and from a git URL, each extra has to work alone, and be asked for by name where it is missing."""

import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer

from scripts.installs import uses
from scripts.installs.fresh import built_wheel, git_url, install
from scripts.programs.redis import ensure_redis_server
from scripts.servers.ports import LOOPBACK, free_port
from scripts.servers.postgres import PostgresServer
from scripts.servers.redis import RedisServer

_IMPORTED_BY_THE_USER = {"otel"}  # So flarestep has no occasion to ask for it.


def main() -> int:
    failures = 0
    with tempfile.TemporaryDirectory(prefix="installs-") as scratch, services(Path(scratch)):
        for distribute in (built_wheel, git_url):
            folder = Path(scratch, distribute.__name__)
            source = distribute(folder / "clone")
            bare = install(folder / "bare", source)
            for extra in uses.USES:
                with_it, without = use(install(folder / extra, source, extra), extra), use(bare, extra)
                works = with_it.returncode == 0
                is_asked_for = f"`{extra}` extra" in without.stdout or extra in _IMPORTED_BY_THE_USER
                print(f"{distribute.__name__:12} {extra:11} {'ok' if works and is_asked_for else 'FAILED'}", flush=True)
                if not (works and is_asked_for):
                    failures += 1
                    print(f"Without the extra:\n{without.stdout}" if works else with_it.stdout)
    return 1 if failures else 0


def use(python: Path, extra: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory(prefix="use-") as empty:
        return subprocess.run(
            [python, "-I", uses.__file__, extra],
            cwd=empty,
            env=os.environ | {"FREE_PORT": str(free_port())},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )


@contextmanager
def services(folder: Path) -> Iterator[None]:
    """Redis, Postgres and a stand-in for S3, all on loopback, with their addresses in the environment."""
    ensure_redis_server()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = ThreadedMotoServer(LOOPBACK, port := free_port(), verbose=False)
    with RedisServer(folder / "redis") as redis, PostgresServer() as postgres:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FLARESTEP_"))]:
            del os.environ[name]
        os.environ.update(
            REDIS_URL=redis.url,
            POSTGRES_URL=postgres.url,
            AWS_ENDPOINT_URL=f"http://{LOOPBACK}:{port}",
            AWS_ACCESS_KEY_ID="example",
            AWS_SECRET_ACCESS_KEY="example",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )
        s3.start()
        try:
            boto3.client("s3").create_bucket(Bucket="blobs")
            yield
        finally:
            s3.stop()
