//! From CUPTI's 32-bit correlation ids to ids that only rise. A job that is bound by launches uses up 32 bits in three
//! or four hours.

use marey_format::internal::{Nanos, RankTime};

/// No job makes 2^31 CUDA calls in less than this.
const LONG_SILENCE: Nanos = Nanos::from_millis(10 * 60 * 1000);

#[derive(Default)]
pub(super) struct Correlations {
    highest: Option<i64>,
    latest_time: Option<RankTime>,
}

impl Correlations {
    /// CUPTI has been detached. Wherever its next ids begin, they come out above all so far.
    pub(super) fn restart(&mut self) {
        self.highest = self.highest.map(|highest| ((highest >> 32) + 2) << 32);
    }

    /// `time` is when the record began, if it says.
    #[inline]
    pub(super) fn widen(&mut self, id: u32, time: Option<RankTime>) -> i64 {
        let highest = self.highest.unwrap_or(id.into());
        let ahead = id.wrapping_sub(highest as u32);
        // Records come out of order, so the nearer of the two directions is the right one. But CUPTI also counts
        // while it is off or lent, and after a long silence an id is new however far it has moved.
        let follows_silence = time.zip(self.latest_time).is_some_and(|(time, latest)| time - latest > LONG_SILENCE);
        let distance = if follows_silence { i64::from(ahead) } else { i64::from(ahead as i32) };
        self.highest = Some(highest.max(highest + distance));
        self.latest_time = self.latest_time.max(time);
        highest + distance
    }
}
