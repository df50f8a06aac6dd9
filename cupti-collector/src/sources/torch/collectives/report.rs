//! Puts a call into a process group in the ring.

use crate::events::host::{Call, Carrier, Event};
use crate::session::ring::with_ring;
use crate::sources::torch::abi::{self, Function, TORCH};

pub struct CollectiveCall<'a> {
    pub op: &'a str,
    pub group: &'a str,
    pub dtype: &'a str,
    pub bytes: i64,
    pub peer: Option<i32>,
    pub tag: i32,
    pub carrier: Carrier,
    pub is_batched: bool,
}

pub fn launch_collective(&CollectiveCall { op, group, dtype, bytes, peer, tag, carrier, is_batched }: &CollectiveCall) {
    let Drawn { handle, torch_thread } = draw_handle(carrier);
    with_ring(|ring| {
        let [op, group, dtype] = [op, group, dtype].map(|text| ring.label(text.as_bytes()));
        let call = Call { op, group, dtype, bytes, peer, tag, carrier, is_batched };
        ring.push_with_counters(Event::Launch { call, handle, torch_thread });
    });
}

pub fn collective_returned(carrier: Carrier, failed: bool) {
    let handle = draw_handle(carrier).handle;
    with_ring(|ring| ring.push(Event::Returned { handle, failed }));
}

/// The next RecordFunction handle and PyTorch's id of this thread, or zeros.
#[derive(Default)]
struct Drawn {
    handle: u64,
    torch_thread: u8,
}

/// A Gloo span gets its handle inside the call that launches it, so handles drawn before and after that call tell which
/// launch it belongs to.
fn draw_handle(carrier: Carrier) -> Drawn {
    let Some((library, layout)) = TORCH.get().filter(|_| carrier == Carrier::Gloo) else { return Drawn::default() };
    let Some(offset) = layout.handle else { return Drawn::default() };
    // SAFETY: the self-test found the handle at this offset, and the thread id at its own.
    library.with_user_scope(|function: Function| unsafe {
        Drawn { handle: function.field(offset), torch_thread: function.field::<u64>(abi::THREAD_ID) as u8 }
    })
}
