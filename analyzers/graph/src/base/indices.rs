//! A type for each kind of number and index, so that none can be used in another's place.
//!
//! A *number* is what the job itself calls a rank or a step, and what users see. An *index* is a position in one of the
//! analysis's own lists, which are `TiVec`s that take no other type.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A global rank. The ranks of a trace need not be consecutive or begin at 0.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RankNumber(pub i32);

/// A step as the job counts it, which is the same on all ranks.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StepNumber(pub i64);

/// Numbers print bare, in lists of them too, and widen to `i64` for the functions that put numbers into words.
macro_rules! plain_numbers {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(&self.0, out)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(self, out)
            }
        }

        impl From<$name> for i64 {
            fn from(number: $name) -> Self {
                number.0.into()
            }
        }
    )*};
}
plain_numbers!(RankNumber, StepNumber);

/// Declares types that index a `TiVec`. They are 32 bits wide, because a large job has millions of edges.
#[macro_export]
macro_rules! index_types {
    ($($(#[$doc:meta])* $visibility:vis struct $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        $visibility struct $name(u32);

        #[allow(dead_code, reason = "not every index needs each of these")]
        impl $name {
            $visibility const FIRST: Self = Self(0);

            /// Its position, counted from 0.
            #[inline]
            $visibility fn get(self) -> usize {
                self.0 as usize
            }

            #[inline]
            $visibility fn next(self) -> Self {
                Self(self.0 + 1)
            }

            #[inline]
            $visibility fn previous(self) -> Option<Self> {
                self.0.checked_sub(1).map(Self)
            }
        }

        impl From<usize> for $name {
            #[inline]
            fn from(position: usize) -> Self {
                Self(position as u32)
            }
        }

        impl From<$name> for usize {
            #[inline]
            fn from(index: $name) -> Self {
                index.get()
            }
        }
    )*};
}
pub(crate) use index_types;

index_types! {
    /// One of a job's processes.
    pub struct ProcessIndex;
    /// One of a job's steps.
    pub struct JobStepIndex;
    /// One of a process's own steps. A process that recorded only some of the job's steps counts them from 0.
    pub struct StepIndex;
    /// One of a job's collectives.
    pub struct CollectiveIndex;
    /// One of a process's calls of collectives.
    pub struct CallIndex;
    /// One of a process's kernels.
    pub struct KernelIndex;
    /// One of the times that a process's host waited for a device.
    pub struct HostWaitIndex;
    /// One of the hooks in the edit of a process.
    pub struct HookIndex;
}
