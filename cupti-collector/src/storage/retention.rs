//! Which of a process's own parts are deleted, so that its files stay within a size.

use std::collections::VecDeque;

use marey_format::internal::{FullJournal, Retired, Steps, Table};

/// A part, or a full journal that is about to become one.
pub(crate) struct SealedPart {
    pub id: FullJournal,
    pub bytes: u64,
    pub last_step: Option<i64>,
}

pub(crate) struct Retention {
    /// The limit for the parts alone, without the journals.
    limit_bytes: u64,
    /// The parts of `steps`, oldest first.
    summary: VecDeque<SealedPart>,
    /// The parts of all other tables, oldest first.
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

    /// Returns the parts that must be deleted now. The summary goes last, but leaves the latest detail a quarter of the
    /// room.
    pub(crate) fn add(&mut self, part: SealedPart) -> Vec<SealedPart> {
        if part.id.table.name == Steps::SPEC.name {
            self.summary.push_back(part);
        } else {
            self.detail.push_back(part);
        }
        let mut summary_bytes: u64 = self.summary.iter().map(|part| part.bytes).sum();
        let mut detail_bytes: u64 = self.detail.iter().map(|part| part.bytes).sum();
        let mut surplus = Vec::new();
        while summary_bytes + detail_bytes > self.limit_bytes {
            let (parts, bytes) = if detail_bytes > self.limit_bytes / 4 {
                (&mut self.detail, &mut detail_bytes)
            } else {
                (&mut self.summary, &mut summary_bytes)
            };
            let Some(oldest) = parts.pop_front() else { break };
            *bytes -= oldest.bytes;
            surplus.push(oldest);
        }
        surplus
    }
}

impl SealedPart {
    pub(crate) fn note_as_deleted(&self, retired: &mut Retired) {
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
                let id = FullJournal::new(table, "", part);
                let surplus = retention.add(SealedPart { id, bytes, last_step: Some(i64::from(part) * 10 + 9) });
                surplus.iter().for_each(|part| part.note_as_deleted(&mut retired));
            }
            (retired.parts.get("steps").copied(), retired.first_whole_step)
        };
        assert_eq!(run(0..9), (None, None));
        assert_eq!(run(9..50), (None, Some(450)));
        assert_eq!(run(50..200), (Some(120), Some(1980)));
    }
}
