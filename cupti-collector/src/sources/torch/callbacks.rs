//! The operator path. After a thread's first event it takes no lock and no GIL, and allocates only for a new name.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{Duration, Instant};

use super::abi::{self, BACKWARD_FUNCTION, Callback, FUNCTION, Function, Layout, Observer, TORCH, USER_SCOPE, Value};
use super::arguments;
use crate::base::threads::contain_panic;
use crate::events::host::{Detail, Event, Scope};
use crate::session::ring::{Opening, with_ring};

/// Shapes that need more numbers than this are left out.
const MAX_DIMS: usize = 48;
/// The further numbers that types and scalar arguments may take.
const MAX_ARGUMENT_DIMS: usize = 64;

static OPEN_GLOO_SPANS: AtomicI64 = AtomicI64::new(0);

/// `Light` observes user scopes, which costs an operator nothing; `Full` observes operators as well.
pub fn set_operator_detail(detail: Detail) {
    static REGISTERED: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
    let Some((library, layout)) = TORCH.get() else { return };
    let wanted = [detail != Detail::Off, detail == Detail::Full, detail == Detail::Full];
    for ((slot, callback), wanted) in REGISTERED.iter().zip(callbacks(layout)).zip(wanted) {
        match (slot.load(Relaxed), wanted) {
            (0, true) => slot.store(library.add(callback), Relaxed),
            (1.., false) => library.remove(slot.swap(0, Relaxed)),
            _ => {}
        }
    }
}

/// A Gloo worker wakes whoever waits for it before it ends its span. Without this, the last collective before the
/// trace is closed or read could look unfinished. One that really is unfinished costs the whole, short wait.
pub(crate) fn let_gloo_spans_end() {
    let deadline = Instant::now() + Duration::from_millis(100);
    while OPEN_GLOO_SPANS.load(Acquire) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// One callback each for user scopes, operators and the backward pass, which spares reading the scope from the object.
fn callbacks(layout: &Layout) -> [Callback; 3] {
    let mut user = Callback::new::<Recording<USER_SCOPE>>(USER_SCOPE, Some(end_user_scope));
    user.needs_ids = true;
    let mut operator = Callback::new::<Recording<FUNCTION>>(FUNCTION, Some(end_operator));
    operator.needs_inputs = layout.tensor_rank.is_some();
    [user, operator, Callback::new::<Recording<BACKWARD_FUNCTION>>(BACKWARD_FUNCTION, Some(end_operator))]
}

struct Recording<const SCOPE: usize>;

impl<const SCOPE: usize> Observer for Recording<SCOPE> {
    #[inline]
    unsafe fn started(function: Function) {
        let Some((library, layout)) = TORCH.get() else { return };
        contain_panic(|| {
            // SAFETY: the name is used within this callback.
            let name = unsafe { library.name(function) };
            if SCOPE == USER_SCOPE && name.starts_with(b"gloo:") {
                OPEN_GLOO_SPANS.fetch_add(1, Relaxed);
            }
            with_ring(|ring| {
                let scope = match SCOPE {
                    FUNCTION => Scope::Operator,
                    BACKWARD_FUNCTION => Scope::Backward,
                    _ => Scope::User,
                };
                // Few operators need the longer array, so the others do not clear it.
                let mut shapes = [0; MAX_DIMS];
                let mut shapes_and_arguments;
                let mut opening = Opening::new(function.address(), name, scope);
                // SAFETY: the self-test confirmed each offset, and the inputs are valid during a start callback.
                unsafe {
                    let number = if SCOPE == USER_SCOPE { layout.handle } else { layout.sequence };
                    opening.number = number.map_or(-1, |offset| function.field(offset));
                    if let (Some(sequence), Some(_)) = (layout.sequence, layout.handle) {
                        let forward_thread = sequence + abi::SEQUENCE_TO_FORWARD_THREAD;
                        let offset = if SCOPE == BACKWARD_FUNCTION { forward_thread } else { abi::THREAD_ID };
                        opening.torch_thread = function.field::<u64>(offset) as u8;
                    }
                    if let (FUNCTION, Some(sequence), Some(rank)) = (SCOPE, layout.sequence, layout.tensor_rank) {
                        let inputs = inputs_of(function, sequence + abi::SEQUENCE_TO_INPUTS);
                        opening.dims = read_shapes(inputs, rank, &mut shapes).map(|count| &shapes[..count]);
                        if let (Some(shapes), Some(arguments)) = (opening.dims, &layout.arguments)
                            && arguments::are_wanted(name)
                        {
                            shapes_and_arguments = [0; MAX_DIMS + MAX_ARGUMENT_DIMS];
                            let (first, rest) = shapes_and_arguments.split_at_mut(shapes.len());
                            first.copy_from_slice(shapes);
                            let count = shapes.len() + arguments::read_arguments(inputs, arguments, rest);
                            opening.dims = Some(&shapes_and_arguments[..count]);
                        }
                    }
                }
                if SCOPE == USER_SCOPE {
                    ring.begin(&opening, wants_counters(opening.name))
                } else {
                    ring.begin_operator(&opening)
                }
            });
        });
    }
}

unsafe extern "C" fn end_operator(function: Function, _: usize) {
    contain_panic(|| _ = with_ring(|ring| ring.end_operator(function.address())));
}

unsafe extern "C" fn end_user_scope(function: Function, _: usize) {
    let Some((library, _)) = TORCH.get() else { return };
    contain_panic(|| {
        let end = Event::End { key: function.address() };
        // SAFETY: the name is used within this callback.
        let name = unsafe { library.name(function) };
        with_ring(|ring| if wants_counters(name) { ring.push_with_counters(end) } else { ring.push(end) });
        if name.starts_with(b"gloo:") {
            OPEN_GLOO_SPANS.fetch_sub(1, Release);
        }
    });
}

/// A worker's counters say nothing of who waited. Sends and receives end on the waiting thread, where they do.
fn wants_counters(name: &[u8]) -> bool {
    !(name.starts_with(b"gloo:") || name.starts_with(b"nccl:")) || matches!(&name[5..], b"send" | b"recv")
}

/// # Safety
/// `offset` must have been confirmed, and the result must not outlive the start callback.
#[inline]
unsafe fn inputs_of<'a>(function: Function, offset: usize) -> &'a [Value] {
    // SAFETY: the caller's promise. The pointer may be null only if there are no inputs.
    unsafe {
        match function.field::<usize>(offset + 8) {
            0 => &[],
            count => std::slice::from_raw_parts(function.field::<*const Value>(offset), count),
        }
    }
}

/// Reads the fields themselves: calling `sizes()` on a symbolic tensor would add guards to the user's compiled code.
///
/// # Safety
/// `rank_offset` must have been confirmed, and the inputs must be live.
#[inline]
unsafe fn read_shapes(inputs: &[Value], rank_offset: usize, dims: &mut [i32]) -> Option<usize> {
    let mut count = 0_usize;
    // SAFETY: the caller's promise. A value tagged as a tensor always points to a `TensorImpl`, even if undefined.
    unsafe {
        for value in inputs.iter().filter(|value| value.tag == abi::TENSOR_TAG) {
            let rank_place = (value.payload + rank_offset) as *const usize;
            let rank = rank_place.read();
            let sizes = if rank <= abi::INLINE_RANK {
                rank_place.add(1).cast()
            } else {
                rank_place.add(1).read() as *const i64
            };
            let slots = dims.get_mut(count..count.checked_add(rank)? + 1)?;
            slots[0] = rank as i32;
            for (index, slot) in slots[1..].iter_mut().enumerate() {
                *slot = sizes.add(index).read().try_into().ok()?;
            }
            count += rank + 1;
        }
    }
    Some(count)
}
