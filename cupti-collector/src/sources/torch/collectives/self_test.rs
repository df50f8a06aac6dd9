//! Confirms all that the hook assumes of torch, on one call of an operator that is made for the purpose.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;

use super::dispatcher::{BoxedKernel, Call, DispatchKeys, Dispatcher, OperatorHandle, Stack};
use super::payload::Layout;
use crate::base::own_memory::OwnMemory;
use crate::sources::torch::abi::{TENSOR_TAG, Value};

/// What the caller knows of its call of `marey::probe(Tensor[] tensors, ProcessGroup group) -> ()`.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveProbe {
    /// The addresses of the two `TensorImpl`s, a float32 and a float64 of 105 elements each.
    pub tensors: [usize; 2],
    /// The address of the `ProcessGroup`.
    pub group: usize,
}

pub(super) struct Confirmed {
    pub dispatcher: &'static Dispatcher,
    pub keys: DispatchKeys,
    pub layout: Layout,
}

/// Set once the self-test has passed. Until then no hook is put in.
pub(super) static CONFIRMED: OnceLock<Confirmed> = OnceLock::new();

thread_local! {
    static PROBE: Cell<Option<(CollectiveProbe, DispatchKeys)>> = const { Cell::new(None) };
    static FOUND: Cell<Option<Confirmed>> = const { Cell::new(None) };
}

/// `call_probe` makes the call on this thread, and returns whether it reached the operator's kernel for CPUs.
pub fn test_collective_hook<E>(
    probe: CollectiveProbe,
    keys: DispatchKeys,
    call_probe: impl FnOnce() -> Result<bool, E>,
) -> Result<Result<(), String>, E> {
    let kernels = [(c"probe", inspect as BoxedKernel)].into_iter();
    let (dispatcher, registration) = match Dispatcher::get().and_then(|it| Ok((it, it.register(c"marey", kernels)?))) {
        Ok(registered) => registered,
        Err(reason) => return Ok(Err(reason)),
    };
    PROBE.set(Some((probe, keys)));
    let has_arrived = call_probe();
    dispatcher.unregister(registration);
    Ok(match (has_arrived?, FOUND.take()) {
        (true, Some(confirmed)) => {
            CONFIRMED.get_or_init(|| confirmed);
            Ok(())
        }
        _ => Err("this torch's dispatcher is laid out in an unknown way".to_owned()),
    })
}

/// If anything is not as assumed, the call is not passed on. Its arguments then stay on the stack, which frees them.
unsafe extern "C-unwind" fn inspect(_: *const c_void, operator: *const OperatorHandle, keys: u64, stack: *mut Stack) {
    let (Some((probe, dispatch_keys)), Ok(dispatcher), Some(memory)) =
        (PROBE.take(), Dispatcher::get(), OwnMemory::open())
    else {
        return;
    };
    let Some(layout) = find_layout(&memory, stack as usize, probe) else { return };
    if !dispatch_keys.is_complete() || !is_named_probe(&memory, operator as usize) {
        return;
    }
    // SAFETY: the handle has just been seen to lead to the operator's entry.
    let own = unsafe { dispatcher.kernel_at(operator, dispatch_keys.backend_select) }.boxed;
    if own.is_some_and(|own| std::ptr::fn_addr_eq(own, inspect as BoxedKernel)) {
        let (later, key) = (keys & dispatch_keys.later, dispatch_keys.route(keys).key);
        FOUND.set(Some(Confirmed { dispatcher, keys: dispatch_keys, layout }));
        // SAFETY: it is this kernel's own call.
        unsafe { dispatcher.pass_on(Call { operator, keys: later, stack }, key) };
    }
}

/// An entry begins with its name, and a string with the address of its text.
fn is_named_probe(memory: &OwnMemory, operator: usize) -> bool {
    let text = memory.word(operator).and_then(|entry| memory.word(entry));
    text.is_some_and(|text| memory.holds(text, &[usize::from_ne_bytes(*b"marey::p")]))
}

fn find_layout(
    memory: &OwnMemory,
    stack: usize,
    CollectiveProbe { tensors, group }: CollectiveProbe,
) -> Option<Layout> {
    let arguments = memory.word(stack + 8)?.checked_sub(2 * size_of::<Value>())?;
    let (list, object) = (memory.value(arguments, 0)?, memory.value(arguments, 1)?);
    let items = memory.find_pair(list, tensors).filter(|items| items.values[0].tag == TENSOR_TAG)?;
    let object_slots = (0..256).step_by(8).find(|&offset| {
        let place = object.payload.wrapping_add(offset);
        let holds_group = |slots: usize| {
            memory.holds(place + 8, &[slots.wrapping_add(size_of::<Value>())]) && memory.holds(slots, &[group])
        };
        memory.word(place).is_some_and(holds_group)
    })?;
    Some(Layout { dtype: memory.find_dtype(tensors)?, list_tag: list.tag, list_items: items.offset, object_slots })
}
