//! The fields of CUPTI's activity records that marey reads.
//!
//! Offsets come from the structs of the newest CUPTI. From 12.1 on, records have only grown at the tail, so an older
//! record is a prefix of those. A record is therefore never read whole, but field by field out of its own bytes, and a
//! field that an older CUPTI lacks is absent rather than garbage.

use std::ffi::c_char;
use std::mem::offset_of;

use crate::bindings;

/// Declares structs of fields, each with a reader for every CUPTI struct that has those fields, and [`fields_read`].
/// A reader takes the bytes of one record, and gives `None` if they are too few.
macro_rules! records {
    ($($(#[$doc:meta])* $name:ident ($($reader:ident: $source:ident),*) $fields:tt)*) => {
        $(
            records!(@struct $(#[$doc])* $name $fields);
            impl $name {
                $(records!(@reader $reader $source $fields);)*
            }
        )*

        /// Where each field is taken to lie.
        pub fn fields_read() -> Vec<FieldPlace> {
            let mut places = Vec::new();
            $($(places.extend(records!(@places $source $fields));)*)*
            places
        }
    };
    (@struct $(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty = $($path:ident).+,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name { $($(#[$note])* pub $field: $type,)* }
    };
    (@reader $reader:ident $source:ident { $($(#[$note:meta])* $field:ident: $type:ty = $($path:ident).+,)* }) => {
        #[inline]
        pub fn $reader(bytes: &[u8]) -> Option<Self> {
            // The compiler checks each field's type against the struct's.
            $(
                #[allow(unused_unsafe)]
                // SAFETY: the function is never called. Only a member of a union needs the block.
                const _: fn(&bindings::$source) -> <$type as Field>::Declared = |record| unsafe { record.$($path).+ };
            )*
            Some(Self { $($field: Field::read(bytes, offset_of!(bindings::$source, $($path).+))?,)* })
        }
    };
    (@places $source:ident { $($(#[$note:meta])* $field:ident: $type:ty = $($path:ident).+,)* }) => {
        [$(FieldPlace {
            record: stringify!($source),
            path: [$(stringify!($path)),+].join("."),
            offset: offset_of!(bindings::$source, $($path).+),
            size: size_of::<<$type as Field>::Declared>(),
        }),*]
    };
}

records! {
    /// What every record begins with.
    Header (read: CUpti_ActivityAPI) {
        kind: u32 = kind,
    }
    /// A call into the runtime or the driver.
    Call (read: CUpti_ActivityAPI) {
        function: u32 = cbid,
        start: u64 = start,
        end: u64 = end,
        thread: u32 = threadId,
        correlation: u32 = correlationId,
    }
    /// What kernels, copies and memsets share, each at offsets of its own.
    Execution (
        of_kernel: CUpti_ActivityKernel13,
        of_copy: CUpti_ActivityMemcpy7,
        of_peer_copy: CUpti_ActivityMemcpyPtoP5,
        of_memset: CUpti_ActivityMemset5
    ) {
        start: u64 = start,
        end: u64 = end,
        device: u32 = deviceId,
        context: u32 = contextId,
        stream: u32 = streamId,
        correlation: u32 = correlationId,
        /// 0 outside a graph.
        graph_node: u64 = graphNodeId,
    }
    Kernel (read: CUpti_ActivityKernel13) {
        name: TextAddress = name,
        grid_x: i32 = gridX,
        grid_y: i32 = gridY,
        grid_z: i32 = gridZ,
        block_x: i32 = blockX,
        block_y: i32 = blockY,
        block_z: i32 = blockZ,
        registers: u16 = registersPerThread,
        static_shared_bytes: i32 = staticSharedMemory,
        dynamic_shared_bytes: i32 = dynamicSharedMemory,
    }
    Memcpy (of_copy: CUpti_ActivityMemcpy7, of_peer_copy: CUpti_ActivityMemcpyPtoP5) {
        direction: u8 = copyKind,
        source_memory: u8 = srcKind,
        destination_memory: u8 = dstKind,
        bytes: u64 = bytes,
    }
    Memset (read: CUpti_ActivityMemset5) {
        bytes: u64 = bytes,
    }
    /// A wait for an event, a stream or a whole context.
    Synchronization (read: CUpti_ActivitySynchronization2) {
        kind: u32 = type_,
        start: u64 = start,
        end: u64 = end,
        correlation: u32 = correlationId,
        context: u32 = contextId,
        stream: u32 = streamId,
        event: u32 = cudaEventId,
        /// From CUPTI 12.8.
        event_use: Option<u64> = cudaEventSyncId,
    }
    /// The recording of a CUDA event.
    CudaEvent (read: CUpti_ActivityCudaEvent3) {
        correlation: u32 = correlationId,
        context: u32 = contextId,
        stream: u32 = streamId,
        event: u32 = eventId,
        /// From CUPTI 12.8.
        event_use: Option<u64> = cudaEventSyncId,
    }
    /// One end of an NVTX range.
    Marker (read: CUpti_ActivityMarker2) {
        flags: u32 = flags,
        id: u32 = id,
        time: u64 = timestamp,
        name: TextAddress = name,
        thread: u32 = objectId.pt.threadId,
    }
    /// Time that CUPTI or the driver took.
    Overhead (read: CUpti_ActivityOverhead3) {
        kind: u32 = overheadKind,
        object_kind: u32 = objectKind,
        /// Only if the object is a thread.
        thread: u32 = objectId.pt.threadId,
        start: u64 = start,
        end: u64 = end,
    }
}

/// Where a C string lay in the recorded process, or 0.
#[derive(Clone, Copy)]
pub struct TextAddress(pub u64);

pub struct FieldPlace {
    /// The name of CUPTI's struct.
    pub record: &'static str,
    pub path: String,
    pub offset: usize,
    pub size: usize,
}

trait Field: Sized {
    /// The field's type in CUPTI's struct.
    type Declared;

    fn read(bytes: &[u8], offset: usize) -> Option<Self>;
}

macro_rules! integer_fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            type Declared = Self;

            #[inline]
            fn read(bytes: &[u8], offset: usize) -> Option<Self> {
                Some(Self::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
            }
        }
    )*};
}

integer_fields!(u8, u16, u32, i32, u64);

impl Field for TextAddress {
    type Declared = *const c_char;

    #[inline]
    fn read(bytes: &[u8], offset: usize) -> Option<Self> {
        u64::read(bytes, offset).map(Self)
    }
}

/// A field that a record may end before.
impl<T: Field> Field for Option<T> {
    type Declared = T::Declared;

    #[inline]
    fn read(bytes: &[u8], offset: usize) -> Option<Self> {
        Some(T::read(bytes, offset))
    }
}
