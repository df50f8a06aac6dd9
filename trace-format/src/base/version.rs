//! The format's version.

/// The newest version of the format that this release reads, and the one it writes.
pub const FORMAT_VERSION: u32 = 1;

/// Where parts and journals carry their version, in their metadata.
pub(crate) const VERSION_KEY: &str = "format_version";
