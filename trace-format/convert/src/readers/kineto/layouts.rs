//! Reads an event quickly if it is laid out like an earlier one.
//!
//! A file has few layouts. The text between two values, with its key, punctuation and white space, is a *joint*, and
//! the joints seen so far form a tree. An event whose joints are all known needs only its values scanned.

use super::event::{Event, Field};
use crate::json::Stop;
use crate::json::lanes::{LANES, Lanes};
use crate::json::scan::Scanner;

/// Past these, further layouts are read the slow way.
const MAX_JOINTS: usize = 4096;
const MAX_SIBLINGS: usize = 12;
const LONGEST_JOINT: usize = 256;
const ROOT: usize = 0;

#[derive(Default)]
struct Joint {
    /// The start of its text, and a bit for each lane past the end of that.
    head: Lanes,
    unused_lanes: u32,
    text: Box<[u8]>,
    /// What the value after it is. The last joint of an event has none.
    field: Option<Field>,
    key: std::ops::Range<usize>,
    /// The first joint that may come next, and another that may stand in this one's place; [`ROOT`] for none.
    child: usize,
    sibling: usize,
}

pub(super) struct Layouts {
    joints: Vec<Joint>,
}

impl Default for Layouts {
    fn default() -> Self {
        Self { joints: vec![Joint::default()] }
    }
}

impl Layouts {
    /// The same as [`Event::read`].
    #[inline]
    pub(super) fn read<'a>(&mut self, bytes: &'a [u8], event: &mut Event<'a>) -> Result<usize, Stop> {
        self.read_known(bytes, event).map_or_else(|| self.learn(bytes, event), Ok)
    }

    #[inline]
    fn read_known<'a>(&self, bytes: &'a [u8], event: &mut Event<'a>) -> Option<usize> {
        event.clear();
        let (mut scanner, mut next) = (Scanner::new(bytes), self.joints[ROOT].child);
        loop {
            let rest = bytes.get(scanner.at..)?;
            let head = Lanes::new(rest.first_chunk()?);
            let joint = loop {
                let joint = (next != ROOT).then(|| &self.joints[next])?;
                let fits = head.equal_to(joint.head) | joint.unused_lanes == u32::MAX;
                if fits && (joint.text.len() <= LANES || rest.starts_with(&joint.text)) {
                    break joint;
                }
                next = joint.sibling;
            };
            scanner.at += joint.text.len();
            let Some(field) = joint.field else { return Some(scanner.at) };
            event.set(field, &rest[joint.key.clone()], scanner.value().ok()?);
            next = joint.child;
        }
    }

    #[cold]
    fn learn<'a>(&mut self, bytes: &'a [u8], event: &mut Event<'a>) -> Result<usize, Stop> {
        let place = |part: &[u8]| part.as_ptr() as usize - bytes.as_ptr() as usize;
        let (mut scanner, mut found, mut start, mut is_regular) = (Scanner::new(bytes), Vec::new(), 0, true);
        event.read_observed(&mut scanner, |field, key, value| {
            // Another event may have an object there, which is not one value.
            is_regular &= field == Field::Argument || key != b"args";
            found.push((&bytes[start..place(value)], Some(field), place(key) - start..place(key) - start + key.len()));
            start = place(value) + value.len();
        })?;
        found.push((&bytes[start..scanner.at], None, 0..0));
        if is_regular && found.iter().all(|(text, ..)| text.len() <= LONGEST_JOINT) {
            found.into_iter().try_fold(ROOT, |parent, (text, field, key)| self.add(parent, text, field, key));
        }
        Ok(scanner.at)
    }

    fn add(&mut self, parent: usize, text: &[u8], field: Option<Field>, key: std::ops::Range<usize>) -> Option<usize> {
        let first = Some(self.joints[parent].child);
        let siblings = std::iter::successors(first, |&joint| Some(self.joints[joint].sibling));
        let siblings: Vec<_> = siblings.take_while(|&joint| joint != ROOT).collect();
        if let Some(&known) = siblings.iter().find(|&&joint| *self.joints[joint].text == *text) {
            return Some(known);
        }
        let added = self.joints.len();
        if added == MAX_JOINTS || siblings.len() == MAX_SIBLINGS {
            return None;
        }
        let head = Lanes::new(&std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)));
        let unused_lanes = u32::MAX.unbounded_shl(text.len() as u32);
        self.joints.push(Joint { head, unused_lanes, text: text.into(), field, key, child: ROOT, sibling: ROOT });
        match siblings.last() {
            Some(&last) => self.joints[last].sibling = added,
            None => self.joints[parent].child = added,
        }
        Some(added)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_layout_reads_as_it_would_the_slow_way_whatever_byte_is_changed() {
        let texts = [
            r#"{"ph": "X", "name": "a\"b", "ts": 1.5, "args": {"a key that is longer than a head": [1, {"x": 2}], "b": -3}}"#,
            r#"{"ph": "X", "name": "c", "ts": 2, "args": {}, "dur": 4}"#,
            r#"{"ph": "X", "name": "c", "ts": 2, "args": 7 , "dur": 4}"#,
            r#"{"ph": "X", "name": "c", "ts": 2, "args": {"args": 1} , "dur": 4}"#,
        ];
        let (mut layouts, mut quick) = (Layouts::default(), 0);
        let texts = texts.map(|text| format!("{text:200}").into_bytes());
        // First, since the changed ones soon fill the tree.
        texts.iter().for_each(|text| assert!(layouts.read(text, &mut Event::default()).is_ok()));
        for text in texts {
            for (at, &byte) in (0..text.len()).flat_map(|at| b" \"{}[],:1x\\".iter().map(move |byte| (at, byte))) {
                let mut changed = text.clone();
                changed[at] = byte;
                for bytes in [&text, &changed] {
                    let (mut scanner, [mut slow, mut found]) = (Scanner::new(bytes), <[Event; 2]>::default());
                    let expected = slow.read(&mut scanner).map(|()| (scanner.at, slow));
                    quick += usize::from(layouts.read_known(bytes, &mut found).is_some());
                    assert_eq!(layouts.read(bytes, &mut found).map(|length| (length, found)), expected);
                }
            }
        }
        assert!(quick > 5000, "{quick}");
    }
}
