//! Places the recorder's losses among the steps, so that one burst of dropped events does not discredit a whole run.

/// A loss is noticed within this many notes of progress, which come once a second.
const NOTES_UNTIL_NOTICED: usize = 3;
/// Past this many stretches, the last one grows instead.
const MOST_STRETCHES: usize = 64;
/// The end of a stretch whose last step is not known yet.
const OPEN: i64 = i64::MAX;

pub(crate) struct LossySteps {
    /// The step that was running at each of the latest notes, oldest first.
    recent: [i64; NOTES_UNTIL_NOTICED],
}

impl LossySteps {
    pub(crate) fn new() -> Self {
        Self { recent: [0; NOTES_UNTIL_NOTICED] }
    }

    pub(crate) fn note_loss(&self, stretches: &mut Vec<[i64; 2]>) {
        let first = self.recent[0];
        let is_full = stretches.len() >= MOST_STRETCHES;
        match stretches.last_mut() {
            Some([_, last]) if first <= *last || is_full => *last = OPEN,
            _ => stretches.push([first, OPEN]),
        }
    }

    /// Returns whether it ended a stretch.
    pub(crate) fn note_progress(&mut self, running_step: i64, stretches: &mut [[i64; 2]]) -> bool {
        self.recent.rotate_left(1);
        self.recent[NOTES_UNTIL_NOTICED - 1] = running_step;
        let Some([_, last @ OPEN]) = stretches.last_mut() else { return false };
        // The job may be a step ahead of what the writer has seen.
        *last = running_step.saturating_add(1);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_covers_the_steps_of_the_seconds_around_it() {
        let (mut lossy, mut stretches) = (LossySteps::new(), Vec::new());
        for second in 1..=60 {
            if [20, 21, 50].contains(&second) {
                lossy.note_loss(&mut stretches);
            }
            lossy.note_progress(10 * second, &mut stretches);
        }
        assert_eq!(stretches, [[170, 211], [470, 501]]);
    }
}
