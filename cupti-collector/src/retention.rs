//! Which of a process's own parts go, so that its files stay within a size.

use std::collections::VecDeque;

use marey_format::internal::{FullJournal, Retired, Steps, Table};

pub(crate) struct SealedPart {
    pub id: FullJournal,
    pub bytes: u64,
    pub last_step: Option<i64>,
}

pub(crate) struct Retention {
    /// For the parts alone.
    limit_bytes: u64,
    /// Both oldest first.
    summary: VecDeque<SealedPart>,
    detail: VecDeque<SealedPart>,
}

impl Retention {
    /// Open journals fill up to this. As much again may wait to be sealed, and once more be a draft or a copy.
    pub(crate) fn journal_bytes(max_bytes: u64) -> u64 {
        max_bytes / 6
    }

    pub(crate) fn new(max_bytes: u64, journal_bytes: u64) -> Self {
        let limit_bytes = max_bytes.saturating_sub(3 * journal_bytes);
        Self { limit_bytes, summary: VecDeque::new(), detail: VecDeque::new() }
    }

    /// Returns the parts that must go now. The summary goes last, but leaves the latest detail a quarter of the room.
    pub(crate) fn add(&mut self, part: SealedPart) -> Vec<SealedPart> {
        let is_summary = part.id.table.name == Steps::SPEC.name;
        if is_summary { &mut self.summary } else { &mut self.detail }.push_back(part);
        let size = |parts: &VecDeque<SealedPart>| parts.iter().map(|part| part.bytes).sum::<u64>();
        let (mut summary, mut detail, mut going) = (size(&self.summary), size(&self.detail), Vec::new());
        while summary + detail > self.limit_bytes {
            let (parts, bytes) = match detail > self.limit_bytes / 4 {
                true => (&mut self.detail, &mut detail),
                false => (&mut self.summary, &mut summary),
            };
            going.extend(parts.pop_front().inspect(|part| *bytes -= part.bytes));
        }
        going
    }
}

impl SealedPart {
    pub(crate) fn note_as_gone(&self, retired: &mut Retired) {
        retired.parts.insert(self.id.table.name.to_owned(), self.id.part + 1);
        retired.first_whole_step = retired.first_whole_step.max(self.last_step.map(|step| step.saturating_add(1)));
    }
}

#[cfg(test)]
mod tests {
    use marey_format::internal::Spans;

    use super::*;

    #[test]
    fn the_summary_goes_last_and_leaves_room_for_the_latest_detail() {
        let (mut retention, mut retired) = (Retention::new(1000, 0), Retired::default());
        let mut run = |parts: std::ops::Range<u32>| {
            for (part, (table, bytes)) in parts.flat_map(|part| [(part, (Spans::SPEC, 100)), (part, (Steps::SPEC, 10))])
            {
                let id = FullJournal { table, process: String::new(), part };
                let going = retention.add(SealedPart { id, bytes, last_step: Some(i64::from(part) * 10 + 9) });
                going.iter().for_each(|part| part.note_as_gone(&mut retired));
            }
            (retired.parts.get("steps").copied(), retired.first_whole_step)
        };
        assert_eq!(run(0..9), (None, None));
        assert_eq!(run(9..50), (None, Some(450)));
        assert_eq!(run(50..200), (Some(120), Some(1980)));
    }
}
