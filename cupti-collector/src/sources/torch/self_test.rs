//! Finds the fields that move between versions of torch, by watching one known multiplication and one known sum.

use std::cell::Cell;

use super::abi::{self, ArgumentLayout, Callback, FUNCTION, Function, Layout, Library, Observer, TORCH, USER_SCOPE};
use crate::base::own_memory::OwnMemory;
use crate::base::threads::contain_panic;

/// What the caller knows of the `a * b`, and then the `b.sum([3, 5], keepdim=True)`, that it runs on this thread
/// between [`SelfTest::begin`] and `finish`.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// The sequence number that autograd will give it.
    pub sequence: i64,
    /// The addresses of the two `TensorImpl`s. `a` is a float32 of [3, 5, 7], and `b` a float64 of [1, 1, 1, 3, 5, 7].
    pub tensors: [usize; 2],
}

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub shapes: bool,
    pub sequence_numbers: bool,
    pub handles: bool,
    pub arguments: bool,
}

pub struct SelfTest {
    library: &'static Library,
    registrations: [u64; 2],
}

thread_local! {
    static PROBE: Cell<Option<Probe>> = const { Cell::new(None) };
    static FOUND: Cell<Option<Layout>> = const { Cell::new(None) };
}

impl SelfTest {
    pub fn begin(probe: Probe) -> Result<Self, String> {
        let library = Library::get()?;
        PROBE.set(Some(probe));
        FOUND.set(None);
        let mut operator = Callback::new::<Self>(FUNCTION, None);
        operator.needs_inputs = true;
        let mut user = Callback::new::<Self>(USER_SCOPE, None);
        user.needs_ids = true;
        Ok(Self { library, registrations: [operator, user].map(|callback| library.add(callback)) })
    }

    /// Operators can be recorded from then on.
    pub fn finish(self) -> Result<Capabilities, String> {
        let mut layout = FOUND.take().ok_or("torch did not report the self-test's operator")?;
        layout.handle = layout.sequence.map(|at| at + abi::SEQUENCE_TO_HANDLE).filter(|&at| self.counts_up(at));
        let (_, layout) = TORCH.get_or_init(|| (self.library, layout));
        Ok(Capabilities {
            shapes: layout.tensor_rank.is_some(),
            sequence_numbers: layout.sequence.is_some(),
            handles: layout.handle.is_some(),
            arguments: layout.arguments.is_some(),
        })
    }

    /// Whether the number at this offset rises from one RecordFunction to the next, as a handle does.
    fn counts_up(&self, handle: usize) -> bool {
        // SAFETY: both offsets lie within the zeroed place that the object is built in.
        let read = |function: Function| unsafe { [handle, abi::THREAD_ID].map(|at| function.field::<u64>(at)) };
        let [first, thread] = self.library.with_user_scope(read);
        let [second, _] = self.library.with_user_scope(read);
        first > 0 && (1..1000).contains(&second.wrapping_sub(first)) && Some(thread) == self.library.thread_id()
    }
}

impl Drop for SelfTest {
    fn drop(&mut self) {
        PROBE.set(None);
        for registration in self.registrations {
            self.library.remove(registration);
        }
    }
}

impl Observer for SelfTest {
    unsafe fn started(function: Function) {
        contain_panic(|| {
            let (Some(probe), Ok(library)) = (PROBE.get(), Library::get()) else { return };
            // SAFETY: the name is used within this callback.
            match (unsafe { library.name(function) }, FOUND.get()) {
                (b"aten::mul", None) => FOUND.set(Some(search(function.address() as usize, probe).unwrap_or_default())),
                (b"aten::sum", Some(layout)) => {
                    PROBE.set(None);
                    let arguments = search_arguments(function.address() as usize, probe, layout);
                    FOUND.set(Some(Layout { arguments, ..layout }));
                }
                _ => {}
            }
        });
    }
}

/// `function` is the sum's.
fn search_arguments(function: usize, Probe { tensors, .. }: Probe, layout: Layout) -> Option<ArgumentLayout> {
    let memory = OwnMemory::open().filter(|_| layout.tensor_rank.is_some())?;
    let values = memory.word(function + layout.sequence? + abi::SEQUENCE_TO_INPUTS)?;
    let (list, keepdim) = (memory.value(values, 1)?, memory.value(values, 2)?);

    let dtype = memory.find_dtype(tensors)?;
    let items = memory.find_pair(list, [3, 5])?;
    let (list_items, int_tag) = (items.offset, items.values[0].tag);
    let are_distinct = keepdim.tag != int_tag && keepdim.tag != list.tag && list.tag != int_tag;
    let found = ArgumentLayout { dtype, int_tag, bool_tag: keepdim.tag, list_tag: list.tag, list_items };
    (are_distinct && keepdim.payload as u8 == 1).then_some(found)
}

/// `function` is the multiplication's.
fn search(function: usize, Probe { sequence, tensors }: Probe) -> Option<Layout> {
    let memory = OwnMemory::open()?;
    let word = |address| memory.word(address);
    let holds = |address, words: &[usize]| memory.holds(address, words);
    let is_input = |values: usize, index: usize| {
        memory.value(values, index).is_some_and(|value| value.payload == tensors[index] && value.tag == abi::TENSOR_TAG)
    };
    let sequence = (0..512).step_by(8).find(|offset| {
        let inputs = function + offset + abi::SEQUENCE_TO_INPUTS;
        holds(function + offset, &[sequence as usize])
            && holds(inputs + 8, &[2])
            && word(inputs).is_some_and(|values| is_input(values, 0) && is_input(values, 1))
    })?;
    let tensor_rank = (0..192).step_by(8).find(|offset| {
        let [a, b] = tensors.map(|tensor| tensor + offset);
        holds(a, &[3, 3, 5, 7]) && holds(b, &[6]) && word(b + 8).is_some_and(|sizes| holds(sizes, &[1, 1, 1, 3, 5, 7]))
    });
    Some(Layout { sequence: Some(sequence), tensor_rank, ..Layout::default() })
}
