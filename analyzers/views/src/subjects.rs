//! What each card of the verdict is about, in terms of what a step's view has. *Show it* selects that.

use marey_diagnose::{Analysis, Card, Place, Topic as CardTopic};
use marey_gpus::KernelName;
use marey_graph::{RankNumber, TimeKind};

pub(crate) struct Topic<'a> {
    /// Empty if it is about all ranks.
    pub ranks: &'a [RankNumber],
    pub places: &'a [Place],
    /// The most telling first. The later ones are for steps and traces that lack the detail for it.
    pub subjects: &'static [Subject],
}

/// Takes the kind, the operator and the name of a kernel. On a CPU the last two are the same.
pub(crate) type WorkTest = fn(TimeKind, &str, &str) -> bool;

/// The texts say what is selected. That may be more than the card's rule has priced, so they claim no more.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    /// The host's time of these kinds.
    Host(&'static str, &'static [TimeKind]),
    IdleForHost,
    /// The collectives whose operation passes the test.
    Calls(&'static str, fn(&str) -> bool),
    Waits,
    WaitsForLateRanks,
    Work(&'static str, WorkTest),
    /// Only the work that the card's places launched.
    WorkAtPlaces(&'static str, WorkTest),
    /// The host's calls of the card's places.
    Places,
    /// The same and, where the trace has no stacks to name the code, the untraced time.
    PlacesOrUntraced,
    /// The annotations whose names begin like this.
    Annotations(&'static str),
}

/// One for each of the analysis's cards. It is `None` where a card is about nothing within a step.
pub(crate) fn topics(analysis: &Analysis) -> Vec<Option<Topic<'_>>> {
    analysis.cards().iter().map(|card| topic(analysis, card)).collect()
}

fn topic<'a>(analysis: &'a Analysis, card: &Card) -> Option<Topic<'a>> {
    if let Some(position) = card.finding {
        let finding = &analysis.stragglers.findings[position];
        return Some(Topic { ranks: &finding.ranks, places: &finding.places, subjects: of_cause(finding.cause) });
    }
    if card.topic == CardTopic::Verdict && !analysis.stragglers.late_ranks.is_empty() {
        return Some(Topic { ranks: &[], places: &[], subjects: &[Subject::WaitsForLateRanks] });
    }
    let bottleneck = analysis.bottlenecks.iter().find(|bottleneck| bottleneck.text == card.text)?;
    Some(Topic { ranks: &[], places: &bottleneck.places, subjects: of_bottleneck(bottleneck.kind) })
}

const LOADING: Subject = Subject::Host("data loading", &[TimeKind::DataLoading]);
const GC: Subject = Subject::Host("garbage collection", &[TimeKind::Gc]);
const ASLEEP: Subject = Subject::Host("the host's stalls", &[TimeKind::Stall]);
const HOST: Subject = Subject::Host("the host's own time", &[TimeKind::Host, TimeKind::Stall, TimeKind::Untraced]);
const BLOCKED: Subject = Subject::Host("the host's waits for its GPU", &[TimeKind::Blocked]);
const ALL_WORK: Subject = Subject::Work("all the work", |_, _, _| true);
const WORK_AT_PLACES: Subject = Subject::WorkAtPlaces("the work", |_, _, _| true);
const ALL_CALLS: Subject = Subject::Calls("all collectives", |_| true);
const BARRIERS: Subject = Subject::Calls("the barriers", |op| op == "barrier");
const REDUCTIONS: Subject = Subject::Calls("the reductions", |op| op.contains("reduce"));
const LAYOUT_CONVERSIONS: Subject = Subject::Work("the kernels that convert a layout", |_, _, name| {
    ["nchwToNhwc", "nhwcToNchw", "batched_transpose"].iter().any(|part| name.contains(part))
});
const COPIES: [Subject; 2] = anywhere_if_not_at_places("the copies", |kind, _, _| kind == TimeKind::Memory);
const PRODUCTS: [Subject; 2] = anywhere_if_not_at_places("the matrix products and convolutions", is_product);
const STREAMING: [Subject; 2] = anywhere_if_not_at_places("the work other than products", |kind, operator, name| {
    kind == TimeKind::Compute && !is_product(kind, operator, name)
});
const ATTENTION: [Subject; 2] = [
    Subject::WorkAtPlaces("the work other than linear layers", |_, operator, _| !operator.contains("linear")),
    Subject::Work("softmax and the batched products", |_, operator, _| {
        ["oftmax", "bmm", "attention"].iter().any(|part| operator.contains(part))
    }),
];

const fn anywhere_if_not_at_places(words: &'static str, test: WorkTest) -> [Subject; 2] {
    [Subject::WorkAtPlaces(words, test), Subject::Work(words, test)]
}

fn is_product(_: TimeKind, operator: &str, name: &str) -> bool {
    let is_product_on_cpu = operator == name && ["mm", "matmul", "linear"].iter().any(|end| operator.ends_with(end));
    is_product_on_cpu || KernelName::read(name).is_arithmetic
}

fn of_cause(cause: &str) -> &'static [Subject] {
    match cause {
        "data_loading" => &[LOADING],
        "gc" => &[GC],
        "slow_link" => &[ALL_CALLS],
        "slow_device" | "more_work" | "stage_imbalance" | "cpu_contention" => &[ALL_WORK, HOST],
        "slow_operator" => &[WORK_AT_PLACES, ALL_WORK],
        "host_stall" => &[ASLEEP, Subject::Places, HOST],
        "allocator" | "recompilation" => &[Subject::Places, ASLEEP, HOST],
        _ => &[Subject::Places, ALL_WORK, HOST],
    }
}

/// A kind that is not listed shows the places that its card names.
fn of_bottleneck(kind: &str) -> &'static [Subject] {
    match kind {
        "input_pipeline" => &[LOADING, Subject::Places, HOST],
        "gc" => &[GC],
        "synchronisation" => &[BLOCKED, Subject::Places],
        "host_bound" => &[Subject::IdleForHost, HOST],
        "host_code" => &[Subject::PlacesOrUntraced, HOST],
        "unfused_optimizer" | "cpu_optimizer" => &[Subject::Annotations("Optimizer.step"), Subject::Places],
        "gil_contention" => &[ASLEEP, HOST],
        "cpu_contention" => &[Subject::IdleForHost, ALL_WORK],
        "pipeline_bubble" => &[Subject::Waits],
        "barriers" => &[BARRIERS, ALL_CALLS],
        "redundant_communication" => &[REDUCTIONS, ALL_CALLS],
        "exposed_communication" | "small_collectives" | "small_fsdp_units" => &[ALL_CALLS],
        "blocking_copies" | "small_copies" => &COPIES,
        "full_precision" | "misaligned_sizes" => &PRODUCTS,
        "layout_conversion" => &[LAYOUT_CONVERSIONS],
        "unfused_attention" => &ATTENTION,
        "unfused_elementwise" => &STREAMING,
        "recomputation" => &[WORK_AT_PLACES, Subject::Places],
        _ => &[Subject::Places, HOST],
    }
}
