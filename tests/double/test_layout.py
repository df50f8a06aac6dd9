"""What the Rust side believes of CUPTI's records and numbers, against the C compiler on NVIDIA's headers.

layout.json lists every field, constant and callback id that the collector can use. A test of the collector writes it
from the declarations themselves, and fails when it is out of date.
"""

import json
import re
import subprocess

import pytest
import rig

OURS = json.loads((rig.HERE / "layout.json").read_text())
# Our struct for each kind of record, and the name in records.h of the one that a version writes.
RECORDS = {
    "CUpti_ActivityAPI": "Call",
    "CUpti_ActivityCudaEvent3": "Event",
    "CUpti_ActivityKernel13": "Kernel",
    "CUpti_ActivityMarker2": "Marker",
    "CUpti_ActivityMemcpy7": "Memcpy",
    "CUpti_ActivityMemcpyPtoP5": "PeerCopy",
    "CUpti_ActivityMemset5": "Memset",
    "CUpti_ActivityOverhead3": "Overhead",
    "CUpti_ActivitySynchronization2": "Sync",
}


def fields_read(record):
    return [name.split(".", 1)[1] for name in OURS["offsets"] if name.startswith(f"{record}.")]


def run(command, program):
    subprocess.run([*command, "-o", program], check=True)
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    return {name: tuple(map(int, numbers)) for name, *numbers in map(str.split, lines)}


@pytest.fixture(scope="module")
def ours():
    """The offset and size of each field, and the value of each constant."""
    fields = {name: (offset, OURS["sizes"][name]) for name, offset in OURS["offsets"].items()}
    return fields | {name: (value,) for name, value in OURS["constants"].items()}


def preprocessed(version):
    command = [*rig.compiler(version), "-E", "-P", rig.HERE / "records.h"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def theirs(version, folder):
    """The same for those that this version has, and the size of each record."""
    header = preprocessed(version)
    lines = [f'printf("{name} %d\\n", (int){name});' for name in OURS["constants"] if re.search(rf"\b{name}\b", header)]
    for record, alias in RECORDS.items():
        end = re.search(rf"}}\s*{re.search(rf'typedef ([A-Za-z_0-9]+) {alias};', header)[1]};", header).start()
        body = header[header.rindex("typedef struct", 0, end) : end]
        lines.append(f'printf("{record} %zu\\n", sizeof({alias}));')
        for path in fields_read(record):
            # bindgen adds an underscore to Rust's keywords.
            member = path.removesuffix("_")
            if re.search(rf"\b{member.split('.')[0]}\b", body):
                place = f"offsetof({alias}, {member}), sizeof((({alias} *)0)->{member})"
                lines.append(f'printf("{record}.{path} %zu %zu\\n", {place});')
    includes = ['#include "records.h"', "#include <stddef.h>", "#include <stdio.h>"]
    (folder / "layout.c").write_text("\n".join([*includes, "int main(void) {", *lines, "}"]))
    return run([*rig.compiler(version), folder / "layout.c"], folder / "layout")


def test_every_read_of_a_record_is_one_that_these_tests_can_see():
    assert {name.split(".")[0] for name in OURS["offsets"]} == set(RECORDS)
    # An empty list would leave nothing to compare.
    assert {"start", "end", "streamId", "gridX"} <= set(fields_read("CUpti_ActivityKernel13"))
    assert "CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL" in OURS["constants"]


@pytest.mark.parametrize("version", rig.WHEELS)
def test_each_field_that_is_read_lies_where_the_header_puts_it(ours, version, tmp_path):
    found = theirs(version, tmp_path)
    assert {name: found[name] for name in ours if name in found} == {name: ours[name] for name in ours if name in found}
    absent = sorted(name for name in ours if name not in found and "." in name)
    # These must stay optional in the decoder.
    newer = ["CUpti_ActivityCudaEvent3.cudaEventSyncId", "CUpti_ActivitySynchronization2.cudaEventSyncId"]
    assert absent == (newer if version == "12.1" else [])
    for name in absent:
        assert sum(ours[name]) > found[name.split(".")[0]][0], f"{name} would be read out of padding"
    assert version != "newest" or set(ours) <= set(found)


@pytest.mark.parametrize("version", rig.WHEELS)
def test_each_callback_id_belongs_to_the_function_that_it_is_listed_for(version):
    declared = re.findall(r"CUPTI_(RUNTIME|DRIVER)_TRACE_CBID_(\w+)\s*=\s*(\d+)", preprocessed(version))
    # Twins differ by an ABI version, a mark for the per-thread default stream, or leading underscores.
    names = {f"{kind}.{number}": name.strip("_").split("_")[0] for kind, name, number in declared}
    expected = OURS["calls"]
    known = [key for key in expected if version == "newest" or names.get(key, "SIZE") != "SIZE"]
    assert expected["RUNTIME.211"] == "cudaLaunchKernel"
    assert {key: names.get(key) for key in known} == {key: expected[key] for key in known}
