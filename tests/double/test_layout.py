"""What the Rust side believes of CUPTI's records and numbers, against the C compiler on NVIDIA's headers.

The fields and constants are found in the collector's source, so one that is newly read is checked at once.
"""

import re
import subprocess

import pytest
import rig

COLLECTOR = rig.HERE.parent.parent / "cupti-collector"
# Files are told apart by what they hold, so they may be moved, renamed or split.
FILES = [file.read_text() for file in sorted(COLLECTOR.glob("**/src/**/*.rs"))]
[BINDINGS] = [text for text in FILES if "pub struct CUpti_ActivityAPI" in text]
SOURCE = "\n".join(text for text in FILES if text != BINDINGS)
DECODER = "\n".join(text for text in FILES if text != BINDINGS and re.search(r"\b(field|offset_of)!\(", text))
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
CONSTANTS = sorted(set(re.findall(r"\bCUPTI_(?:ACTIVITY|ERROR|SUCCESS)\w*", SOURCE)))


def fields_read(record):
    """A read names its struct, or the `Record` of its function, or is in a macro, which is given device work."""
    paths, alias = set(), None
    uses = r"type Record = (\w+)|\b(?:field!\(\s*[\w$]+,|offset_of!\()\s*([\w$]+),\s*([\w.]+)"
    in_macros = re.findall(r"\b(device_work|copy)!\(\s*self,\s*fields,\s*(\w+)", DECODER)
    macros = {macro for macro, name in in_macros if {"Record": "CUpti_ActivityKernel13"}.get(name, name) == record}
    for use in re.finditer(uses, DECODER):
        alias, owner = use[1] or alias, use[2]
        if owner == "$record":
            macro = re.findall(r"macro_rules! (\w+)", DECODER[: use.start()])[-1]
            owner = record if macro in macros or (macros and macro == "device_work") else None
        if {"Record": alias}.get(owner, owner) == record:
            paths.add(use[3])
    return sorted(paths)


def run(command, program):
    subprocess.run([*command, "-o", program], check=True)
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    return {name: tuple(map(int, numbers)) for name, *numbers in map(str.split, lines)}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """The offset and size of each field, and the value of each constant, from rustc."""
    lines = [f'println!("{name} {{}}", {name});' for name in CONSTANTS]
    for record in RECORDS:
        for path in fields_read(record):
            place = f"std::mem::offset_of!({record}, {path}), width(|record: &{record}| unsafe {{ record.{path} }})"
            lines.append(f'println!("{record}.{path} {{}} {{}}", {place});')
    source = tmp_path_factory.mktemp("layout") / "layout.rs"
    width = "fn width<R, F>(_: fn(&R) -> F) -> usize { size_of::<F>() }"
    source.write_text("\n".join([BINDINGS, width, "fn main() {", *lines, "}"]))
    return run(["rustc", "--edition=2024", "--cap-lints=allow", source], source.with_suffix(""))


def preprocessed(version):
    command = [*rig.compiler(version), "-E", "-P", rig.HERE / "records.h"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def theirs(version, folder):
    """The same for those that this version has, and the size of each record."""
    header = preprocessed(version)
    lines = [f'printf("{name} %d\\n", (int){name});' for name in CONSTANTS if re.search(rf"\b{name}\b", header)]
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
    assert set(re.findall(r"\bCUpti_Activity(?!Kind\b)\w+", SOURCE)) == set(RECORDS)
    # A pattern that finds nothing would leave nothing to compare.
    assert [record for record in RECORDS if not fields_read(record)] == []
    assert {"start", "end", "streamId", "gridX"} <= set(fields_read("CUpti_ActivityKernel13"))
    assert "CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL" in CONSTANTS
    named = re.findall(r"\b(?:field|offset_of)!\([^()]*?([\w.]+)(?:: \w+)?\s*\)", SOURCE)
    assert set(named) == {path for record in RECORDS for path in fields_read(record)}
    assert not re.findall(r"\.bytes(?:::<\w+>)?\((?!\s*offset_of!\([^()]*\)\)).*", DECODER)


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
    listed = re.findall(r'function\((RUNTIME|DRIVER), &\[([\d, ]+)\], "(\w+)"', SOURCE)
    declared = re.findall(r"CUPTI_(RUNTIME|DRIVER)_TRACE_CBID_(\w+)\s*=\s*(\d+)", preprocessed(version))
    # Twins differ by an ABI version, a mark for the per-thread default stream, or leading underscores.
    names = {(kind, int(number)): name.strip("_").split("_")[0] for kind, name, number in declared}
    expected = {(kind, int(number)): name for kind, numbers, name in listed for number in numbers.split(",")}
    known = [key for key in expected if version == "newest" or names.get(key, "SIZE") != "SIZE"]
    assert expected["RUNTIME", 211] == "cudaLaunchKernel"
    assert {key: names.get(key) for key in known} == {key: expected[key] for key in known}
