//! What is in use at one moment, by category, by module and by line, and the curve of that moment's step.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::origins::{Traced, module_in_words};
use super::result::{Category, Holder, Moment, OverStep, Part, Site};

const MOST_HOLDERS: usize = 20;
const MOST_POINTS: usize = 400;

pub(super) struct Judged<'a> {
    pub traced: Traced<'a>,
    /// Of each block.
    pub categories: Vec<Category>,
}

impl Judged<'_> {
    /// The positions of the blocks that are in use.
    fn live_at(&self, moment: usize) -> impl Iterator<Item = usize> {
        let blocks = &self.traced.timeline.blocks;
        (0..blocks.len()).filter(move |&block| blocks[block].life.contains(&moment))
    }

    pub(super) fn parts_at(&self, moment: usize) -> Vec<Part> {
        let timeline = self.traced.timeline;
        let held = self.live_at(moment).map(|block| (self.categories[block], timeline.blocks[block].bytes));
        parts(held.chain([(Category::Other, timeline.events[moment].unexplained)]))
    }

    pub(super) fn by_module(&self, moment: usize) -> Vec<Holder> {
        self.holders(moment, |block| Some(Site::named(module_in_words(self.traced.module(block)?))))
    }

    pub(super) fn by_line(&self, moment: usize) -> Vec<Holder> {
        self.holders(moment, |block| self.traced.site(block))
    }

    fn holders(&self, moment: usize, site_of: impl Fn(usize) -> Option<Site>) -> Vec<Holder> {
        let mut by_site = BTreeMap::<Site, Vec<_>>::new();
        for block in self.live_at(moment) {
            if let Some(site) = site_of(block) {
                by_site
                    .entry(site)
                    .or_default()
                    .push((self.categories[block], self.traced.timeline.blocks[block].bytes));
            }
        }
        let holder = |(site, held): (Site, Vec<_>)| {
            let parts = parts(held.into_iter());
            Some(Holder { site, category: parts.first()?.category, bytes: parts.iter().map(|part| part.bytes).sum() })
        };
        let mut holders: Vec<_> = by_site.into_iter().filter_map(holder).collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders.truncate(MOST_HOLDERS);
        holders
    }

    /// `None` for the state before any allocation.
    pub(super) fn describe(&self, moment: usize, has_steps: bool) -> Option<Moment> {
        let Traced { timeline, origins, spans, .. } = &self.traced;
        let block = timeline.blocks.iter().position(|block| block.life.start == moment && !block.is_older())?;
        Some(Moment {
            step: has_steps.then_some(timeline.events[moment].step),
            phase: origins[block].phase,
            module: self.traced.module(block).map(str::to_owned),
            operator: origins[block].span.and_then(|span| spans.operator(span)).map(marey_text::readable),
        })
    }

    pub(super) fn over_step(&self, moment: usize) -> OverStep {
        let timeline = self.traced.timeline;
        let events = &timeline.events;
        let step = events[moment].step;
        let first = events.partition_point(|event| event.step < step).saturating_sub(1);
        let moments: Vec<_> = (first..events.partition_point(|event| event.step <= step).max(first + 1)).collect();
        let levels = timeline.levels();
        let stretches = moments.chunks(moments.len().div_ceil(MOST_POINTS));
        let points: Vec<_> =
            stretches.filter_map(|stretch| stretch.iter().copied().max_by_key(|&it| levels[it])).collect();

        // Each block is added from the first point that it covers, and taken off after the last.
        let mut bytes = BTreeMap::<Category, Vec<i64>>::new();
        let mut add = |category, life: std::ops::Range<usize>, size: i64| {
            let [start, end] = [life.start, life.end].map(|moment| points.partition_point(|&point| point < moment));
            if start < end && size > 0 {
                let changes = bytes.entry(category).or_insert_with(|| vec![0; points.len() + 1]);
                changes[start] += size;
                changes[end] -= size;
            }
        };
        for (block, &category) in timeline.blocks.iter().zip(&self.categories) {
            add(category, block.life.clone(), block.bytes);
        }
        for &point in &points {
            add(Category::Other, point..point + 1, events[point].unexplained);
        }
        for curve in bytes.values_mut() {
            curve.pop();
            (1..curve.len()).for_each(|point| curve[point] += curve[point - 1]);
        }
        OverStep { times_ns: points.iter().map(|&point| events[point].time - events[first].time).collect(), bytes }
    }
}

/// Sums bytes by category, the largest first.
pub(super) fn parts(held: impl Iterator<Item = (Category, i64)>) -> Vec<Part> {
    let mut by_category = BTreeMap::<Category, i64>::new();
    for (category, bytes) in held.filter(|&(_, bytes)| bytes > 0) {
        let total = by_category.entry(category).or_default();
        *total = total.saturating_add(bytes);
    }
    let mut parts: Vec<_> = by_category.into_iter().map(|(category, bytes)| Part { category, bytes }).collect();
    parts.sort_by_key(|part| Reverse(part.bytes));
    parts
}
