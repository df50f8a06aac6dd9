"""Nsight Systems' SQLite exports, written here in the shape that `nsys export` gives them."""

import contextlib
import gzip
import json
import os
import sqlite3
import struct

import pyarrow
import pytest
from forked import column, processes, rows

import marey

EPOCH = 1_779_782_330_176_752_435
KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
SETUP, MESSAGE = 1, 2
FIELDS = {
    SETUP: [("NCCL communicator ID", 18, None), ("No. of ranks", 5, 8), ("Rank", 5, 12)],
    MESSAGE: [("NCCL communicator ID", 18, None), ("Message size [bytes]", 22, 8), ("Peer rank", 5, 16)],
}


class Export:
    """A table has only the columns that its rows were given, as older exports lack many."""

    def __init__(self):
        self.tables = {"TARGET_INFO_SESSION_START_TIME": [{"utcEpochNs": EPOCH}]}
        self.strings, self.pid, self.device, self.correlation = {}, 100, 0, 0
        for schema, fields in FIELDS.items():
            for name, kind, offset in fields:
                self.add(
                    "NVTX_PAYLOAD_SCHEMA_ENTRIES", domainId=1, schemaId=schema, type=kind, name=name, offset=offset
                )

    def add(self, table, **row):
        self.tables.setdefault(table, []).append(row)

    def string(self, text):
        return self.strings.setdefault(text, len(self.strings))

    @property
    def process(self):
        return 1 << 48 | self.pid << 24

    def call(self, name, start):
        self.correlation += 1
        row = {"globalTid": self.process | 7, "correlationId": self.correlation, "nameId": self.string(name)}
        self.add("CUPTI_ACTIVITY_KIND_RUNTIME", start=start, end=start + 2, **row)
        return {"globalPid": self.process, "deviceId": self.device, "correlationId": self.correlation}

    def kernel(self, name, launch, **columns):
        own = self.call("cudaLaunchKernel_v7000", launch) | {"streamId": 7, "demangledName": self.string(name)}
        self.add(KERNELS, start=launch + 50, end=launch + 80, **own | columns)

    def range(self, text, start, end, **columns):
        self.add("NVTX_EVENTS", start=start, end=end, eventType=59, globalTid=self.process | 7, text=text, **columns)

    def nccl(self, name, start, end, schema=None, *values):
        body = schema and struct.pack("<Qii" if schema == SETUP else "<QQi", 0xABC, *values)
        blob = schema and struct.pack("<4Q", 1, schema, len(body), 32) + body
        self.range(None, start, end, textId=self.string(name), binaryData=blob)

    def save(self, path, script=""):
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.execute("pragma synchronous = off")
            db.execute("create table StringIds (id integer not null primary key, value text)")
            db.executemany("insert into StringIds (value, id) values (?, ?)", self.strings.items())
            for table, listed in self.tables.items():
                names = list({name: None for row in listed for name in row})
                db.execute(f"create table {table} ({','.join(names)})")
                values = [[row.get(name) for name in names] for row in listed]
                db.executemany(f"insert into {table} values ({','.join('?' * len(names))})", values)
            db.executescript(script)
        return path


def small(kernels=1):
    export = Export()
    for at in range(kernels):
        export.kernel("gemm", 100 + 100 * at)
    return export


def pick(found, *columns):
    return [tuple(row[name] for name in columns) for row in found]


def test_work_gets_its_step_operator_and_time(tmp_path):
    export = Export()
    export.range("ProfilerStep#4, op_id = 1", 0, 1000)
    export.range("Optimizer.step#SGD.step, op_id = 2", 50, 900)
    export.range("aten::mm, seq = 9, op_id = 3, sizes = [[8, 4], [4, 2]], input_op_ids = [(1,0), (2,0)]", 90, 200)
    sizes = {"gridX": 3, "gridY": 2, "gridZ": 1, "staticSharedMemory": 16, "dynamicSharedMemory": 32}
    export.kernel("gemm", 100, **sizes)
    copy = export.call("cudaMemcpyAsync_v3020", 300)
    export.add("CUPTI_ACTIVITY_KIND_MEMCPY", start=310, end=330, bytes=64, copyKind=1, srcKind=1, dstKind=2, **copy)
    memset = export.call("cudaMemsetAsync_v3020", 990)
    export.add("CUPTI_ACTIVITY_KIND_MEMSET", start=1010, end=1020, bytes=4, memKind=2, **memset)
    export.add("NVTX_EVENTS", start=5, eventType=34, globalTid=export.process | 7, text="a mark")
    file = export.save(tmp_path / "report.sqlite")

    assert pick(rows(file, "steps"), "step", "start_ns", "duration_ns") == [(4, EPOCH, 1000)]
    assert pick(rows(file, "kernels"), "name", "step", "operator", "start_ns", "bytes", "grid", "shared_bytes") == [
        ("gemm", 4, "aten::mm", EPOCH + 150, None, "[3,2,1]", 48),
        ("Memcpy HtoD (Pinned -> Device)", 4, "Optimizer.step#SGD.step", EPOCH + 310, 64, None, None),
        ("Memset (Device)", 4, None, EPOCH + 1010, 4, None, None),
    ]
    assert pick(rows(file, "spans"), "kind", "name", "thread", "sequence", "shapes")[:3] == [
        ("annotation", "Optimizer.step#SGD.step", 7, None, None),
        ("operator", "aten::mm", 7, 9, "[[8,4],[4,2]]"),
        ("api", "cudaLaunchKernel", 7, None, None),
    ]


def test_a_wait_names_the_latest_record_of_its_event(tmp_path):
    export = small()
    for start, stream, number in (200, 7, 1), (210, 8, 2), (230, 9, 3):
        record = export.call("cudaEventRecord_v3020", start)
        export.add("CUPTI_ACTIVITY_KIND_CUDA_EVENT", streamId=stream, eventId=5, eventSyncId=number, **record)
        if number > 1:
            # The second awaits a record that the export lacks.
            wait = export.call("cudaStreamWaitEvent_v3020", start + 5) | {"eventSyncId": 2 if number == 2 else 4}
            export.add(
                "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", start=start + 5, syncType=2, streamId=20, eventId=5, **wait
            )
    wait = export.call("cudaDeviceSynchronize_v3020", 300)
    export.add("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", start=300, end=400, syncType=4, streamId=2**32 - 1, **wait)
    marey.open(export.save(tmp_path / "report.sqlite")).save(tmp_path / "out")

    import pyarrow.parquet

    found = pyarrow.parquet.read_table(tmp_path / "out/syncs").sort_by("start_ns").to_pylist()
    assert pick(found, "kind", "correlation", "stream", "awaited_stream", "awaited_correlation") == [
        ("event_record", 2, 7, None, None),
        ("event_record", 3, 8, None, None),
        ("stream_wait", 4, 20, 8, 3),
        ("event_record", 5, 9, None, None),
        ("stream_wait", 6, 20, None, None),
        ("device_sync", 7, None, None, None),
    ]


def communicate(export, place):
    def group(start, calls):
        export.nccl("ncclGroupStart", start, start + 1)
        for at, (name, size) in enumerate(calls):
            export.nccl(name, start + 2 + 2 * at, start + 3 + 2 * at, MESSAGE, size, 1 - place)
        export.nccl("ncclGroupEnd", start + 20, start + 40)
        export.call("cudaThreadExchangeStreamCaptureMode_v10010", start + 21)
        export.kernel("ncclDevKernel_SendRecv(args)", start + 30)

    export.nccl("ncclCommInitRankConfig", 10, 20, SETUP, 2, place)
    export.nccl("ncclReduceScatter", 100, 140, MESSAGE, 64, -1)
    export.kernel("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL(args)", 110)
    group(200, [("ncclAllReduce", 8), ("ncclAllReduce", 16)])
    group(300, [("ncclSend", 32), ("ncclRecv", 48)])
    export.range("nccl:all_to_all, op_id = 5", 399, 450)
    group(400, [("ncclSend", 10), ("ncclRecv", 7), ("ncclSend", 20), ("ncclRecv", 7)])
    export.kernel("ncclDevKernel_Broadcast_RING_LL(args)", 500)


def test_nccls_ranges_give_collectives_their_sizes_peers_and_ranks_across_files(tmp_path):
    for name, place in ("a", 1), ("b", 0):
        export = Export()
        export.pid += place
        communicate(export, place)
        export.save(tmp_path / f"{name}.sqlite")
    marey.open(tmp_path).save(tmp_path / "out")
    assert [(it["source"]["file"], it["groups"]["abc"]["ranks"]) for it in processes(tmp_path / "out")] == [
        ("b.sqlite", [0, 1]),
        ("a.sqlite", [0, 1]),
    ]
    assert pick(rows(tmp_path / "out", "collectives", rank=0), "op", "group_name", "bytes", "peer", "start_ns") == [
        ("reduce_scatter", "abc", 128, None, EPOCH + 160),
        ("all_reduce", "abc", 24, None, EPOCH + 280),
        ("send", "abc", 32, 1, EPOCH + 380),
        ("recv", "abc", 48, 1, EPOCH + 380),
        ("all_to_all", "abc", 30, None, EPOCH + 480),
        ("broadcast", None, None, None, EPOCH + 550),
    ]


def test_a_payload_may_be_json(tmp_path):
    export = Export()
    export.range(
        "ncclAllReduce", 90, 140, jsonText=json.dumps({"NCCL communicator ID": 255, "Message size [bytes]": 9})
    )
    export.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)", 100)
    assert pick(rows(export.save(tmp_path / "a.sqlite"), "collectives"), "communicator", "bytes") == [("ff", 9)]


def test_the_processes_of_several_hosts_are_numbered_by_host_and_gpu(tmp_path):
    for host in "node10", "node2":
        export = Export()
        export.add("TARGET_INFO_SYSTEM_ENV", name="Hostname", value=host)
        export.add("TARGET_INFO_SYSTEM_ENV", name="DeviceEnvironment", value="RANK=1;TOKEN=secret")
        for export.pid, export.device in (100, 1), (101, 0):
            export.kernel(f"{host} gpu{export.device}", len(host) * 100)
            export.add("TARGET_INFO_GPU", id=5 + export.device, name=f"H100 {export.device}", smCount=132)
            export.add("TARGET_INFO_CUDA_DEVICE", pid=export.pid, cudaId=export.device, gpuId=5 + export.device)
        export.pid = 99
        export.range("the launcher has no GPU", 0, 10)
        export.save(tmp_path / f"{host}.sqlite")
    trace = marey.open(tmp_path)
    assert column("name", trace.kernels.to_pylist()) == ["node2 gpu0", "node2 gpu1", "node10 gpu0", "node10 gpu1"]
    assert "the number is a guess" in trace.warnings[0]
    trace.save(tmp_path / "out")
    last = processes(tmp_path / "out")[3]
    assert (last["host"], pick(last["devices"], "index", "name", "multiprocessors")) == ("node10", [(1, "H100 1", 132)])
    assert "secret" not in json.dumps(last)


@pytest.mark.parametrize(
    ("table", "row"),
    [
        ("TARGET_INFO_SYSTEM_ENV", {"name": "DeviceEnvironment", "value": "LOCAL_RANK=1;RANK=5;SLURM_PROCID=0"}),
        ("META_DATA_CAPTURE", {"name": "PROCESS_0:ENVIRONMENT_VARIABLE", "value": 'SLURM_PROCID="5"'}),
        ("MPI_RANKS", {"globalTid": 1 << 48 | 100 << 24 | 100, "rank": 5}),
    ],
)
def test_a_rank_that_the_export_gives_is_kept(tmp_path, table, row):
    export = small()
    export.add(table, **row)
    trace = marey.open(export.save(tmp_path / "report.sqlite"))
    assert (column("rank", trace.kernels.to_pylist()), trace.warnings) == ([5], [])


@pytest.mark.parametrize("codec", [None, "gzip", "zstd"])
def test_compression_and_odd_names_change_nothing_and_nothing_is_written_beside_it(tmp_path, codec):
    content = small(3).save(tmp_path / "plain", "pragma journal_mode = wal").read_bytes()
    (folder := tmp_path / "a b?mode=rw#%41").mkdir()
    (folder / "x").write_bytes(pyarrow.compress(content, codec, asbytes=True) if codec else content)
    assert column("start_ns", rows(folder, "kernels")) == [EPOCH + 150, EPOCH + 250, EPOCH + 350]
    assert os.listdir(folder) == ["x"]


def test_an_old_export_with_few_tables_and_columns_is_read(tmp_path):
    script = f"""
        create table StringIds (id, value); insert into StringIds values (3, 'gemm');
        create table {KERNELS} (start, end, shortName); insert into {KERNELS} values (10, 30, 3), (40, null, 3);
    """
    with contextlib.closing(sqlite3.connect(tmp_path / "old.sqlite")) as db:
        db.executescript(script)
    assert pick(rows(tmp_path, "kernels"), "name", "start_ns", "duration_ns") == [("gemm", 10, 20)]
    assert "1 events were left out" in marey.open(tmp_path).warnings[0]


def test_a_graph_that_was_traced_whole_is_busy_time_with_advice(tmp_path):
    export = small()
    export.add("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", start=300, end=900, **export.call("cudaGraphLaunch_v10000", 290))
    file = export.save(tmp_path / "report.sqlite")
    assert pick(rows(file, "kernels"), "kind", "duration_ns") == [("kernel", 30), ("busy", 600)]
    assert "--cuda-graph-trace=node" in marey.open(file).warnings[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_export_keeps_its_first_rows_and_says_so(tmp_path, pack):
    content = pack(small(5000).save(tmp_path / "whole").read_bytes())
    (tmp_path / "cut").write_bytes(content[: len(content) * 4 // 5])
    trace = marey.open(tmp_path / "cut")
    assert 1000 < trace.kernels.num_rows < 5000
    assert set(trace.kernels["duration_ns"].to_pylist()) == {30}
    assert any(f"rows of {KERNELS} are missing" in warning for warning in trace.warnings)


def test_no_view_or_generated_column_is_run(tmp_path):
    endless = "with recursive n(start) as (select 1 union all select start + 1 from n)"
    script = f"""
        create view NVTX_EVENTS as {endless} select start from n where start < 0;
        alter table {KERNELS} add column registersPerThread as (length(hex(zeroblob(1000))));
    """
    assert pick(rows(small().save(tmp_path / "a.sqlite", script), "kernels"), "name", "registers") == [("gemm", None)]


def test_what_is_no_usable_export_gets_its_reason(tmp_path):
    def refused(path, message):
        with pytest.raises(marey.Error, match=message):
            marey.open(path)

    refused(Export().save(tmp_path / "empty.sqlite"), "no work on a GPU; record with `nsys profile")
    refused(small().save(tmp_path / "virtual.sqlite", "create virtual table x using fts5(a)"), "a virtual table")
    content = small().save(tmp_path / "report.sqlite").read_bytes()
    (tmp_path / "head.sqlite").write_bytes(content[:4096])
    refused(tmp_path / "head.sqlite", "export it again")
    (tmp_path / "bomb.zst").write_bytes(pyarrow.compress(content + bytes(70 << 20), "zstd", asbytes=True))
    refused(tmp_path / "bomb.zst", "unpacks to over 200 times its size")
    (tmp_path / "report.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 2026.2.1\n" + bytes(range(256)))
    refused(tmp_path / "report.nsys-rep", "run `nsys export --type sqlite .*report.nsys-rep`")
    assert marey.open(tmp_path / "report.*").warnings == []
