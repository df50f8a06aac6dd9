//! The places in the code at which some time was spent: Python functions where there are stacks, and else spans.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{KernelIndex, ProcessDetail, StackIndex, is_autograd_node, length, ratio, share};
use marey_text::readable;

use super::frames::frames_to_name;
use crate::model::Place;

const MOST_PLACES: usize = 8;
/// A place with a smaller share of the time is left out.
const LEAST_SHARE: f64 = 0.03;
/// One sample alone could be anywhere by chance.
const FEWEST_SAMPLES: usize = 2;

/// Some cost, and when the host caused it.
pub(crate) struct Charge {
    pub time: Range<RankTime>,
    pub cost: Nanos,
    /// Set if the cost is a kernel's length.
    pub kernel: Option<KernelIndex>,
}

impl Charge {
    /// The host's own time.
    pub(crate) fn of_host(time: Range<RankTime>) -> Self {
        Self { cost: length(&time), time, kernel: None }
    }
}

/// The costliest first, each with its mean over so many steps.
pub(crate) fn find_places(detail: &ProcessDetail, charges: &[Charge], step_count: usize) -> Vec<Place> {
    let total: Nanos = charges.iter().map(|charge| charge.cost).sum();
    // All the kernels of a backward pass have the same stack, so their operators and modules say more.
    let is_backward =
        |charge: &&Charge| charge.kernel.is_some() && detail.spans_around(charge.time.start).any(is_autograd_node);
    let (backward, others): (Vec<_>, Vec<_>) = charges.iter().partition(is_backward);
    let mut places = functions(detail, &others);
    if places.is_empty() {
        return costliest(spans(detail, charges), total, step_count);
    }
    places.extend(spans(detail, backward));
    costliest(places, total, step_count)
}

/// The same for stacks that are known already, each with its time.
pub(crate) fn places_of_stacks(
    detail: &ProcessDetail,
    stacks: impl Iterator<Item = (StackIndex, Nanos)>,
    step_count: usize,
) -> Vec<Place> {
    let stacks: Vec<_> = stacks.collect();
    let total = stacks.iter().map(|&(_, time)| time).sum();
    costliest(
        functions_of_stacks(detail, stacks.into_iter().map(|(stack, time)| (stack, time.0 as f64))),
        total,
        step_count,
    )
}

fn costliest(mut places: Vec<Place>, total: Nanos, step_count: usize) -> Vec<Place> {
    places.retain(|place| place.duration_ns >= share(total, LEAST_SHARE));
    // The sort is stable, so a function stays ahead of a callee that takes all its time.
    places.sort_by_key(|place| Reverse(place.duration_ns));
    places.truncate(MOST_PLACES);
    for place in &mut places {
        place.duration_ns = Nanos(place.duration_ns.0 / step_count.max(1) as i64);
    }
    places
}

struct Function<'a> {
    name: &'a str,
    file: Option<&'a str>,
    cost_by_line: BTreeMap<Option<u32>, f64>,
}

fn functions(detail: &ProcessDetail, charges: &[&Charge]) -> Vec<Place> {
    let total: Nanos = charges.iter().map(|charge| charge.cost).sum();
    let mut by_stack = BTreeMap::<StackIndex, f64>::new();
    let mut sightings = BTreeMap::<StackIndex, usize>::new();
    for charge in charges {
        let cost_per_time = ratio(charge.cost, length(&charge.time));
        for (stack, time) in detail.stacks_within(charge.time.clone()) {
            *by_stack.entry(stack).or_default() += time.0 as f64 * cost_per_time;
            *sightings.entry(stack).or_default() += 1;
        }
    }
    if !detail.has_sampled_stacks() {
        return functions_of_stacks(detail, by_stack.into_iter());
    }
    // Samples give the shares, and the spans give the whole.
    let to_time = total.0 as f64 / by_stack.values().sum::<f64>().max(1.0);
    let mut places = functions_of_stacks(detail, by_stack.into_iter().map(|(stack, cost)| (stack, cost * to_time)));
    let mut samples = BTreeMap::<_, usize>::new();
    for (stack, count) in sightings {
        for frame in frames_to_name(&detail.frames(stack)) {
            *samples.entry((frame.name, frame.file)).or_default() += count;
        }
    }
    places.retain(|place| samples[&(place.name.as_str(), place.file.as_deref())] >= FEWEST_SAMPLES);
    places
}

fn functions_of_stacks(detail: &ProcessDetail, costs_ns: impl Iterator<Item = (StackIndex, f64)>) -> Vec<Place> {
    let mut functions = Vec::<Function>::new();
    let mut positions = BTreeMap::new();
    for (stack, cost) in costs_ns {
        for frame in frames_to_name(&detail.frames(stack)) {
            let position = *positions.entry((frame.name, frame.file)).or_insert_with(|| {
                functions.push(Function { name: frame.name, file: frame.file, cost_by_line: BTreeMap::new() });
                functions.len() - 1
            });
            *functions[position].cost_by_line.entry(frame.line).or_default() += cost;
        }
    }
    let place = |Function { name, file, cost_by_line }| Place {
        name: name.to_owned(),
        file: file.map(str::to_owned),
        line: cost_by_line.iter().max_by(|a, b| a.1.total_cmp(b.1)).and_then(|(&line, _)| line),
        duration_ns: Nanos(cost_by_line.values().sum::<f64>().round() as i64),
    };
    functions.into_iter().map(place).collect()
}

fn spans<'a>(detail: &ProcessDetail, charges: impl IntoIterator<Item = &'a Charge>) -> Vec<Place> {
    let mut by_span = BTreeMap::<Span, Nanos>::new();
    for charge in charges {
        if let Some(kernel) = charge.kernel {
            let kernel = detail.kernel(kernel);
            let span = Span { name: kernel.operator.unwrap_or(kernel.name), module: kernel.module };
            *by_span.entry(span).or_default() += charge.cost;
            continue;
        }
        let cost_per_time = ratio(charge.cost, length(&charge.time));
        for piece in detail.host_pieces(charge.time.clone()) {
            let span = Span { name: piece.operator.unwrap_or(piece.name), module: piece.module };
            *by_span.entry(span).or_default() += share(length(&piece.time), cost_per_time);
        }
    }
    let mut by_name = BTreeMap::<String, Nanos>::new();
    for (span, cost) in by_span {
        if let Some(name) = span.in_words() {
            *by_name.entry(name).or_default() += cost;
        }
    }
    by_name.into_iter().map(|(name, duration_ns)| Place { name, file: None, line: None, duration_ns }).collect()
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Span<'a> {
    name: &'a str,
    module: Option<&'a str>,
}

impl Span<'_> {
    /// `None` if the name says nothing of the code.
    fn in_words(&self) -> Option<String> {
        if self.name.is_empty() || self.name.starts_with("ProfilerStep#") {
            return None;
        }
        Some(match self.module {
            Some(module) if module == self.name => without_numbers(module),
            Some(module) => format!("{} in {}", readable(self.name), without_numbers(module)),
            None => readable(self.name),
        })
    }
}

/// The layers of a model are one place in its code, so `layers.3.attention` becomes `layers.*.attention`.
pub(crate) fn without_numbers(module: &str) -> String {
    let parts = module.split('.').map(|part| if part.parse::<u32>().is_ok() { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}
