//! How a rule looks at single operators, kernels and calls, and names the places in the code that they come from.
//!
//! A rule gives [`Surveyor::survey`] a function that looks at one [`Step`] and notes what it finds in a [`Found`]. The
//! survey runs that over the job, and gives back the edits, the totals and the places. `sample` adds what takes the
//! shapes of operators. Nothing here knows any one rule, or replays the job.

mod found;
mod frames;
mod locating;
mod precisions;
mod sample;
mod step;
mod survey;

pub(crate) use found::Found;
pub(crate) use frames::frames_to_name;
pub(crate) use locating::{Charge, find_places, places_of_stacks, without_numbers};
pub(crate) use precisions::Precisions;
pub(crate) use sample::{Sample, rated_gpu, ratings_of};
pub(crate) use step::{Step, Work};
pub(crate) use survey::{Steps, Survey, Surveyor};
