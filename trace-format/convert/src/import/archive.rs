//! Archives and compressed files that marey does not read, so that a refusal can say to unpack them.

/// A kind of archive, by the bytes that it has at an offset.
struct Signature {
    offset: usize,
    bytes: &'static [u8],
    kind: &'static str,
    command: &'static str,
}

const SIGNATURES: &[Signature] = &[
    Signature { offset: 257, bytes: b"ustar\0", kind: "a tar archive", command: "tar -xf" },
    Signature { offset: 257, bytes: b"ustar  \0", kind: "a tar archive", command: "tar -xf" },
    Signature { offset: 0, bytes: b"PK\x03\x04", kind: "a zip archive", command: "unzip" },
    Signature { offset: 0, bytes: b"PK\x05\x06", kind: "a zip archive", command: "unzip" },
    Signature { offset: 0, bytes: b"PK\x07\x08", kind: "a zip archive", command: "unzip" },
    Signature { offset: 0, bytes: b"7z\xBC\xAF\x27\x1C", kind: "a 7z archive", command: "7z x" },
    Signature { offset: 0, bytes: b"Rar!\x1A\x07", kind: "a RAR archive", command: "unrar x" },
    Signature { offset: 0, bytes: b"\xFD7zXZ\0", kind: "an xz archive", command: "tar -xf` or `unxz" },
    Signature { offset: 4, bytes: b"1AY&SY", kind: "a bzip2 archive", command: "tar -xf` or `bunzip2" },
    Signature { offset: 0, bytes: b"\x04\x22\x4D\x18", kind: "an LZ4 archive", command: "unlz4" },
    // One layer of these two has been removed already.
    Signature { offset: 0, bytes: b"\x1F\x8B\x08", kind: "compressed twice", command: "gunzip" },
    Signature { offset: 0, bytes: b"\x28\xB5\x2F\xFD", kind: "compressed twice", command: "unzstd" },
];

const ENDINGS: &[&str] = &["tar", "tgz", "tbz2", "txz", "gz", "zst", "zip", "7z", "rar", "xz", "bz2", "lz4"];

/// Why a file with these first bytes is not read, if it is an archive. gzip or zstd must have been undone.
pub(super) fn refusal(head: &[u8]) -> Option<String> {
    let fits =
        |signature: &&Signature| head.get(signature.offset..).is_some_and(|rest| rest.starts_with(signature.bytes));
    let Signature { kind, command, .. } = SIGNATURES.iter().find(fits)?;
    Some(format!("it is {kind}; unpack it with `{command}`, and give marey what comes out"))
}

/// PyTorch's checkpoints are zip archives too, and need no mention when they lie beside a trace.
pub(super) fn is_named_as_one(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, ending)| ENDINGS.contains(&ending.to_ascii_lowercase().as_str()))
}
