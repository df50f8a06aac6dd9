//! Device times from CUDA events, for the steps that CUPTI does not trace.
//!
//! A *point* is an event that a thread of the job records on a stream. The ring gets the host's time of that, and a
//! thread of ours later finds out when the stream got there. Nothing here runs for a kernel's launch, and nothing waits
//! for the device.
//!
//! `timer` is what the recorder calls, and `pace` says which steps it times. `hooks` are the calls into NCCL and CUDA
//! at which points are made, and `imports` sends PyTorch there. `points` makes them, `polling` follows them, and
//! `device_clock` puts their times on the host's clock.
//!
//! The events come from a pool, and are polled every 20 ms. What they cost the job's own threads:
//!
//! | For | Calls into the driver | Of those, events recorded |
//! |---|---|---|
//! | A step | 4 | 1 |
//! | A collective on the main stream | 6 | 2 |
//! | A collective on another stream | 9 | 3 |
//! | A wait for another stream | 6 | 2 |
//! | A wait of the host | 3 | 1 |

mod device_clock;
mod hooks;
mod pace;
mod points;
mod polling;
mod timer;

pub(crate) use timer::Timer;
