"""Recording to a real S3 server on loopback, and reading from it."""

import collections
import json
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forked
import pyarrow.parquet
import pytest
from clusters import Cluster
from commands import command
from forked import Job, Training, wait_until
from servers import MINIO, S3Server

import marey
from marey._buckets import sending
from marey._buckets.spool import Spool
from marey._buckets.store import Store
from marey._common.bucket_urls import bucket_address

pytestmark = pytest.mark.skipif(not MINIO, reason="MinIO is not installed")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture(autouse=True)
def env(server, tmp_path, monkeypatch):
    """No test here runs without the endpoint."""
    variables = server.variables | {"MAREY_UPLOAD_SECONDS": "1", "MAREY_SPOOL": str(tmp_path / "spool")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def url(tmp_path):
    return f"s3://traces/{tmp_path.name}/run é"


def store(url):
    return Store(bucket_address(url))


def steps_in(url):
    try:
        return marey.open(url).steps.num_rows
    except marey.Error:
        return 0


def training(url, folder, options=None):
    """It keeps the number of its steps in the file `done`, until there is a file `stop`."""
    import torch.distributed as dist

    job, count = Training(), 0
    with marey.record(url, spool=folder / "spool", **(options or {})):
        while not (folder / "stop").exists():
            job.steps(1)
            count += 1
            with (folder / "done").open("a") as done:
                done.write(".")
            time.sleep(0.02)
            if (folder / "hang").exists():
                time.sleep(600) if dist.get_rank() == 1 else dist.barrier()
    return count


def steps_done(folder):
    return (folder / "done").stat().st_size if (folder / "done").exists() else 0


def test_a_command_is_recorded_whole_and_every_reader_takes_the_url(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = "import marey, sys, time\nfor _ in range(9): time.sleep(0.01); marey.step()\nprint('fsspec' in sys.modules)"
    done = command("record", "-o", url, "--spool", "spool", "--", sys.executable, "-c", job)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")
    assert list(tmp_path.rglob("*")) == [tmp_path / "spool"]
    trace = marey.open(url)
    assert (trace.warnings, marey.check(Path(url))["valid"]) == ([], True)
    assert trace.sql("select count(*) as n from steps").to_pylist() == [{"n": trace.steps.num_rows}]
    assert command("import", url, "-o", "copy").returncode == 0
    assert marey.open("copy").steps.num_rows == trace.steps.num_rows >= 8
    assert command("diff", url, "copy").returncode == 0
    stored = b"".join(file.read_bytes() for file in Path("copy").rglob("*.*"))
    assert S3Server.SECRET.encode() not in stored
    assert str(tmp_path).encode() not in stored


@pytest.fixture
def fetched(monkeypatch):
    """The bytes that have been fetched of each part."""
    sizes, read = collections.Counter(), Store.read

    def counted(self, name, start, end):
        sizes[name] += end - start
        return read(self, name, start, end)

    monkeypatch.setattr(Store, "read", counted)
    return sizes


@pytest.fixture
def uploaded(url, tmp_path):
    """A trace that is both in a folder and at the URL. Most of its bytes are arguments."""
    folder, bucket = tmp_path / "trace", store(url)
    Cluster(4, 12).write(folder)
    for file in folder.glob("spans/*.parquet"):
        spans = pyarrow.parquet.read_table(file)
        noise = [json.dumps({"noise": os.urandom(400_000 // len(spans)).hex()}) for _ in range(len(spans))]
        spans = spans.drop_columns([name for name in spans.column_names if name == "args"])
        pyarrow.parquet.write_table(spans.append_column("args", pyarrow.array(noise)), file)
    for file in folder.glob("*/*"):
        bucket.upload(str(file.relative_to(folder)), file.read_bytes())
    return folder


def test_only_the_parts_and_columns_that_are_read_are_fetched(url, uploaded, fetched):
    trace, local = marey.open(url), marey.open(uploaded)
    assert trace.steps == local.steps
    assert {name.partition("/")[0] for name in fetched} == {"steps"}
    assert trace.stragglers().to_dict() == local.stragglers().to_dict()
    stored_bytes = sum(file.stat().st_size for file in uploaded.glob("*/*.parquet"))
    assert fetched.total() < stored_bytes / 3
    assert trace.spans == local.spans
    trace.save(uploaded.with_name("copy"))
    assert fetched.total() == stored_bytes
    assert marey.open(uploaded.with_name("copy")).kernels == local.kernels


def test_a_part_that_cannot_be_fetched_fails_the_command_and_is_not_passed_over(url, uploaded):
    trace = marey.open(url)
    store(url).delete(str(next(uploaded.glob("kernels/*")).relative_to(uploaded)))
    with pytest.raises(marey.Error, match="changed or gone"):
        trace.analyze()


def test_a_listing_of_several_pages_is_read_whole(url, tmp_path):
    with marey.record(tmp_path / "one", detail="light"):
        marey.step()
        marey.step()
    [description] = tmp_path.glob("one/processes/*.json")
    process, bucket, objects = json.loads(description.read_text()), store(url), {}
    copies = 1 + 1000 // len(list(tmp_path.glob("one/*/*.parquet")))
    for copy in range(copies):
        for file in tmp_path.glob("one/*/*.parquet"):
            objects[f"{file.parent.name}/{file.name.replace(description.stem, f'p{copy}')}"] = file.read_bytes()
        objects[f"processes/p{copy}.json"] = json.dumps(process).encode()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(bucket.upload, objects, objects.values()))
    assert marey.check(url)["rows"] == copies * marey.check(tmp_path / "one")["rows"] > 0


def test_an_outage_in_mid_run_stalls_nothing_and_loses_nothing(server, url, tmp_path, env):
    with Job(training, url, tmp_path, env=env) as job:
        wait_until(lambda: steps_in(url))
        server.kill()
        try:
            wait_until(lambda: list(tmp_path.glob("spool/*/failing")))
            in_the_outage = steps_done(tmp_path) + 50
            wait_until(lambda: steps_done(tmp_path) > in_the_outage)
        finally:
            server.start()
        wait_until(lambda: steps_in(url) > in_the_outage and not list(tmp_path.glob("spool/*/failing")))
        (tmp_path / "stop").touch()
        [outcome] = job.outcomes()
    [said] = outcome.said
    assert "The job goes on" in said
    assert (steps_in(url), marey.open(url).warnings) == (outcome.value, [])
    assert list(tmp_path.glob("spool/*")) == []


def test_what_a_bucket_refused_is_sent_by_a_repair(url, tmp_path, env):
    with Job(training, url, tmp_path, env=env | {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}) as job:
        wait_until(lambda: steps_done(tmp_path) > 20 and list(tmp_path.glob("spool/*/failing")))
        with pytest.raises(marey.Error, match="holds no trace"):
            marey.check(url, repair=True)
        (tmp_path / "stop").touch()
        [outcome] = job.outcomes()
    assert (outcome.code, "check --repair" in outcome.stderr, "a-wrong-secret" in outcome.stderr) == (0, True, False)
    assert marey.check(url, repair=True)["valid"]
    assert (steps_in(url), list(tmp_path.glob("spool/*"))) == (outcome.value, [])


def test_a_killed_ranks_last_rows_follow_it(url, tmp_path, env):
    with Job(training, url, tmp_path, env=env | {"MAREY_UPLOAD_SECONDS": "600"}):
        wait_until(lambda: steps_done(tmp_path) > 100)
    wait_until(lambda: not list(tmp_path.glob("spool/*")))
    steps = steps_in(url)
    assert steps > 40
    assert marey.check(url, repair=True)["repaired"]
    assert (steps_in(url), store(url).list("journals")) == (steps, {})


def uploader_of(spool):
    commands = {int(file.parent.name): file for file in Path("/proc").glob("[0-9]*/cmdline")}
    for pid, file in commands.items():
        try:
            if os.fsencode(spool) in file.read_bytes().split(b"\0"):
                return pid
        except OSError:
            continue


def test_a_machine_that_vanishes_leaves_its_sealed_parts_and_a_warning(url, tmp_path, env):
    with Job(training, url, tmp_path, env=env):
        wait_until(lambda: steps_in(url) > 30)
        [spool] = tmp_path.glob("spool/*")
        os.kill(uploader_of(spool), signal.SIGKILL)
    shutil.rmtree(spool)
    assert steps_in(url) > 30
    assert any("in a spool" in warning for warning in marey.open(url).warnings)
    assert marey.open(url).analyze().to_dict()["measured_step_ns"] > 20e6


def test_capture_watch_and_hang_work_through_a_bucket(url, tmp_path, env):
    def capture():
        try:
            return marey.capture(url, 100)
        except marey.Error:
            return time.sleep(0.5)

    def full_ranks(step):
        time.sleep(0.5)
        return {row["rank"] for row in forked.rows(url, "steps", step=step, detail="full")}

    with Job(training, url, tmp_path, {"detail": "light", "full_every": 0}, ranks=2, env=env):
        steps = wait_until(capture)
        wait_until(lambda: full_ranks(steps[-1]) == {0, 1})
        (tmp_path / "hang").touch()
        assert any(event["kind"] == "hang" for event in marey.watch(url, wait=0))
        wait_until(lambda: marey.open(url).hang().to_dict()["culprits"] == [1])
    wait_until(lambda: not list(tmp_path.glob("spool/*")))


def test_another_profilers_file_is_read_alone_or_in_its_folder(url):
    file = Path(__file__).parent / "fixtures/jax-cpu.trace.json.gz"
    store(url).upload(file.name, file.read_bytes())
    assert marey.open(f"{url}/{file.name}").spans == marey.open(url).spans == marey.open(file).spans


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("s3://traces/nothing", "holds no trace"),
        ("s3://no-such-bucket/run", "holds no trace"),
        ("s3://name:hunter2@traces/run", "takes no credentials"),
        ("s3://traces/run?signature=hunter2", "takes no credentials"),
        ("s3://traces/../run", "no path in a bucket"),
        ("s3://", "no path in a bucket"),
    ],
)
def test_a_bad_url_is_explained_without_its_secret(given, message):
    with pytest.raises(marey.Error, match=message) as raised:
        marey.open(given)
    assert "hunter2" not in str(raised.value)


def test_a_full_spool_drops_what_was_sent_then_detail_and_steps_last(url, tmp_path, monkeypatch):
    spool = Spool(tmp_path)
    sender = sending.Sender(spool)

    def add(name):
        (spool.trace / name).parent.mkdir(parents=True, exist_ok=True)
        (spool.trace / name).write_bytes(b"x" * 100)

    add("steps/p-0.parquet")
    sender.send_changes(store(url), is_over=False)
    add("steps/p-1.parquet")
    add("spans/p-1.parquet")
    for limit, lost, left in (300, 0, 3), (200, 0, 2), (100, 1, 1):
        monkeypatch.setattr(sending, "_MOST_BYTES", limit)
        assert (sender.make_room(), len(sending.files_of(spool.trace))) == (lost, left)
    sender.send_changes(store(url), is_over=False)
    assert sorted(store(url).list()) == ["steps/p-0.parquet", "steps/p-1.parquet"]


def test_a_refusal_to_read_is_not_taken_for_an_empty_bucket(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(marey.Error, match=r"cannot be read .*signature.* your credentials"):
        marey.open(url)


def test_a_missing_library_gives_its_install_command_before_the_job_starts(monkeypatch, url):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    for call in marey.record, marey.open:
        with pytest.raises(marey.Error, match=r"marey\[s3\]"):
            call(url)
