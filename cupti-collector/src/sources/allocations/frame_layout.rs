//! Where Python keeps a thread's frames. That moves between versions, so it is searched for in a stack that is known.

use crate::base::own_memory::OwnMemory;

/// Newer versions of Python keep flags in the lowest bits of a frame's reference to its code.
const TAG_BITS: usize = 0b111;
/// Where an object holds its type.
const TYPE: usize = 8;
/// Every field that is looked for lies within so many bytes of its structure's start.
const SEARCHED_BYTES: usize = 192;
const MOST_FRAMES: usize = 512;

/// What the caller knows of its own thread's stack.
pub struct FrameProbe {
    /// Innermost first. At least three.
    pub frames: Vec<KnownFrame>,
    /// The addresses of the innermost frame's `co_filename`, and of its `co_qualname` or else `co_name`.
    pub file: usize,
    pub name: usize,
    /// The address of the type of code objects, and their size without their instructions.
    pub code_type: usize,
    pub code_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub struct KnownFrame {
    /// The address of its `f_code`.
    pub code: usize,
    /// Its `f_lasti`.
    pub offset: i32,
}

/// Byte offsets.
#[derive(Clone, Copy)]
pub(super) struct FrameLayout {
    /// In a thread's state, and then in what that points to if the frame is not there itself.
    top: (usize, Option<usize>),
    /// These three are in a frame.
    caller: usize,
    code: usize,
    instruction: Instruction,
    /// These two are in a code object.
    pub file: usize,
    pub name: usize,
    code_type: usize,
}

#[derive(Clone, Copy)]
enum Instruction {
    /// A pointer into the code object, whose instructions begin at `first`.
    Pointer { at: usize, first: usize },
    /// A number of instructions, of two bytes each.
    Count { at: usize },
}

impl FrameLayout {
    /// `None` unless some layout gives exactly the stack that is known.
    pub(super) fn search(thread_state: usize, probe: &FrameProbe) -> Option<Self> {
        let memory = OwnMemory::open()?;
        let word = |address| memory.word(address);
        let fields = || (0..SEARCHED_BYTES).step_by(size_of::<usize>());
        let holding = |object: usize, value: usize| {
            fields().filter(move |field| word(object.wrapping_add(*field)).map(|held| held & !TAG_BITS) == Some(value))
        };
        let [innermost, its_caller, ..] = probe.frames[..] else { return None };
        let file = holding(innermost.code, probe.file).next()?;
        let name = holding(innermost.code, probe.name).next_back()?;

        for top in fields().flat_map(|field| [(field, None), (field, Some(0)), (field, Some(8))]) {
            let Some(frame) = top_frame(thread_state, top, word) else { continue };
            for code in holding(frame, innermost.code) {
                let leads_to_caller = |&field: &usize| {
                    let callers_code = word(frame + field).and_then(|caller| word(caller.wrapping_add(code)));
                    callers_code.map(|held| held & !TAG_BITS) == Some(its_caller.code)
                };
                let first = probe.code_bytes;
                let instructions =
                    || fields().flat_map(|at| [Instruction::Pointer { at, first }, Instruction::Count { at }]);
                let found = fields()
                    .filter(leads_to_caller)
                    .flat_map(|caller| instructions().map(move |instruction| (caller, instruction)))
                    .map(|(caller, instruction)| Self {
                        top,
                        caller,
                        code,
                        instruction,
                        file,
                        name,
                        code_type: probe.code_type,
                    })
                    .find(|layout| layout.gives(thread_state, &probe.frames, word));
                if found.is_some() {
                    return found;
                }
            }
        }
        None
    }

    /// The interpreter has frames of its own between those that a program can see.
    fn gives(&self, thread_state: usize, known: &[KnownFrame], word: impl Copy + Fn(usize) -> Option<usize>) -> bool {
        let mut found = self.frames(thread_state, word);
        // The innermost frame has moved on since it was described.
        found.next().is_some_and(|innermost| innermost.code == known[0].code)
            && known[1..].iter().all(|known| found.by_ref().take(2).any(|frame| frame == *known))
    }

    /// Innermost first. `word` reads memory.
    #[inline]
    pub(super) fn frames(
        &self,
        thread_state: usize,
        word: impl Copy + Fn(usize) -> Option<usize>,
    ) -> impl Iterator<Item = KnownFrame> {
        let caller = move |&frame: &usize| word(frame.wrapping_add(self.caller)).filter(|&caller| caller != 0);
        let frames = std::iter::successors(top_frame(thread_state, self.top, word), caller).take(MOST_FRAMES);
        frames.filter_map(move |frame| {
            let code = word(frame.wrapping_add(self.code))? & !TAG_BITS;
            if code == 0 || word(code.wrapping_add(TYPE))? != self.code_type {
                return None;
            }
            let offset = match self.instruction {
                Instruction::Pointer { at, first } => word(frame.wrapping_add(at))?.wrapping_sub(code + first) as i32,
                Instruction::Count { at } => (word(frame.wrapping_add(at))? as i32).wrapping_mul(2),
            };
            Some(KnownFrame { code, offset })
        })
    }
}

#[inline]
fn top_frame(thread_state: usize, top: (usize, Option<usize>), word: impl Fn(usize) -> Option<usize>) -> Option<usize> {
    let mut frame = word(thread_state + top.0)?;
    if let (Some(field), 1..) = (top.1, frame) {
        frame = word(frame.wrapping_add(field))?;
    }
    (frame != 0).then_some(frame)
}
