//! What is drawn, in terms that both formats have. Times are nanoseconds on the file's clock.

/// Encodes into memory. Calls come rank by rank, and within a rank lane by lane.
pub(super) trait Canvas {
    fn rank(&mut self, rank: i32, name: &str);
    /// A track has one lane, and more where its slices overlap.
    fn lane(&mut self, track: &str, lane: usize);
    /// A lane's slices come in order of time, and nest, the outer one first.
    fn slice(&mut self, slice: &Slice);
    /// These come after the rank's last lane.
    fn reading(&mut self, reading: &Reading);
    fn finish(&mut self);
    /// What has been encoded. The caller may take it away at any time.
    fn bytes(&mut self) -> &mut Vec<u8>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Extent {
    pub start: i64,
    pub end: End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    At(i64),
    /// Viewers draw it to the end of the trace, and say that it did not end.
    Never,
    /// It only marks a moment.
    Instant,
}

impl Extent {
    pub(super) fn last(&self) -> i64 {
        match self.end {
            End::At(end) => end,
            End::Never => i64::MAX,
            End::Instant => self.start,
        }
    }
}

pub(super) struct Slice<'a> {
    pub name: &'a str,
    pub category: &'a str,
    pub extent: Extent,
    pub arguments: &'a [(&'static str, Argument<'a>)],
    pub flows: &'a [FlowEnd],
    pub origin: Option<Origin>,
}

/// The values of some counters at one moment.
pub(super) struct Reading<'a> {
    /// What is measured, such as `GPU 0`.
    pub subject: &'a str,
    pub time: i64,
    pub series: &'a [(&'static str, i64)],
    /// The rest of its row, which is not drawn.
    pub others: &'a [(&'static str, Argument<'a>)],
    pub origin: Option<Origin>,
}

/// Where a row belongs. Whatever has none only repeats or explains other rows.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub table: &'static str,
    /// Its place in the manifest.
    pub process: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Argument<'a> {
    Integer(i64),
    Time(i64),
    Text(&'a str),
    /// Text that should be a JSON object.
    Object(&'a str),
    False,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FlowEnd {
    pub id: u64,
    pub name: &'static str,
    pub is_arrival: bool,
    /// The slice's start, or for an arrival perhaps a later moment inside it.
    pub time: i64,
}

/// Perfetto keeps process 0 for the kernel's idle task.
pub(super) fn process_id(rank: i32) -> i32 {
    rank.saturating_add(1)
}
