//! Items as bytes. The commonest are a tag and a packed row, which is several times as fast as serde.

use marey_format::internal::{Allocation, Kernel, Packed, Span};
use serde::Serialize;

use super::items::{Launched, Role, Timed};
use super::sorter::Item;

const BY_SERDE: u8 = 0;
const PLAIN_SPAN: u8 = 1;
const LAUNCHING_SPAN: u8 = 2;
const ALLOCATION: u8 = 3;
const PLAIN_KERNEL: u8 = 4;

impl Item for Timed {
    #[inline(always)]
    fn write(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Span(row, Role::Plain) => write_packed(PLAIN_SPAN, row, bytes),
            Self::Span(row, Role::Launch) => write_packed(LAUNCHING_SPAN, row, bytes),
            Self::Allocation(row) => write_packed(ALLOCATION, row, bytes),
            other => write_by_serde(other, bytes),
        }
    }

    #[inline(always)]
    fn read(bytes: &[u8]) -> Option<Self> {
        let (&tag, rest) = bytes.split_first()?;
        match tag {
            PLAIN_SPAN => Some(Self::Span(Span::unpack(rest)?, Role::Plain)),
            LAUNCHING_SPAN => Some(Self::Span(Span::unpack(rest)?, Role::Launch)),
            ALLOCATION => Some(Self::Allocation(Allocation::unpack(rest)?)),
            _ => postcard::from_bytes(rest).ok(),
        }
    }
}

impl Item for Launched {
    #[inline(always)]
    fn write(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Kernel(row, None) => write_packed(PLAIN_KERNEL, row, bytes),
            other => write_by_serde(other, bytes),
        }
    }

    #[inline(always)]
    fn read(bytes: &[u8]) -> Option<Self> {
        match bytes.split_first()? {
            (&PLAIN_KERNEL, rest) => Some(Self::Kernel(Kernel::unpack(rest)?, None)),
            (_, rest) => postcard::from_bytes(rest).ok(),
        }
    }
}

#[inline(always)]
fn write_packed(tag: u8, row: &impl Packed, bytes: &mut Vec<u8>) {
    bytes.push(tag);
    row.pack(|packed| bytes.extend_from_slice(packed));
}

fn write_by_serde(item: &impl Serialize, bytes: &mut Vec<u8>) {
    bytes.push(BY_SERDE);
    postcard::to_io(item, bytes).expect("rows are plain data, and a vector takes any write");
}
