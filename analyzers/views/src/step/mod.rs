//! One step, as the Marey graph and the execution flow show it. Nothing here knows the run as a whole.
//!
//! `items` lists what each rank did, `alignment` and `bands` line that up across the ranks, and `flow` arranges it as a
//! tree. `host_lane`, `gaps`, `path` and `extras` give what lies beside the bands and on top of them, and `evidence`
//! picks out what the verdict's cards are about.

mod alignment;
mod bands;
mod evidence;
mod extras;
mod flow;
mod gaps;
mod host_lane;
mod items;
mod path;
mod scale;

use std::collections::BTreeSet;

use marey_graph::{Error, JobStepIndex, RankNumber, length};

use crate::data::{Cell, Leaf, Row, Step};
use crate::scene::{Member, Scene, StepWaits, marey_rows, python_calls, ranks_in_words, span_calls};
use crate::subjects::Topic;
use bands::Bands;
use evidence::{DrawnRow, Picker};
pub(crate) use extras::Extras;
use items::Itemizer;
use scale::{Ruler, Texts};

/// A row has up to this many gaps, and as many bars in each of its two stacks. The rows of a step share the second.
const MOST_DETAILS: usize = 4000;
const MOST_DETAILS_IN_ALL_ROWS: usize = 12_000;

const CUT_STACKS: &str = "The hosts' stacks in the Marey graph have only their longest calls. The flame graph has the \
                          time of all.";
const FOLDED: &str = "The Marey graph folds ranks into rows, which show their median and envelope, and no host, memory \
                      or FLOP/s. The most blamed ranks keep rows of their own.";
const JOINED: &str = "Steps with very many operations have the short ones joined.";

/// The view of a step, and sentences on what it leaves out.
pub(crate) fn draw_step<'a>(
    scene: &'a Scene<'a>,
    extras: &Extras,
    topics: &[Option<Topic>],
    step: JobStepIndex,
) -> Result<(Step<'a>, Vec<&'static str>), Error> {
    let time = scene.job.baseline().step_time(step);
    let ruler = Ruler::new(&time);
    let mut texts = Texts::default();
    let members = marey_rows(scene, step);
    let waits = StepWaits::new(scene, step);
    let itemizer = Itemizer::new(scene, step, &members)?;
    let mut bands = Bands::new(&itemizer, &members, &waits, ruler, &mut texts)?;
    let (flow, leaves) =
        flow::Builder { scene, itemizer: &itemizer, bands: &bands, ruler }.lanes(step, &waits, &mut texts)?;

    let end = ruler.at(time.end).max(1);
    // With no collective to hold it, a rank may be any distance ahead.
    let first_starts = bands.cells.iter().flatten().map(|cell| cell.start).chain(leaves.iter().filter_map(Leaf::start));
    let start = first_starts.min().unwrap_or(0).clamp(-end, 0);
    let shown = ruler.moment(start)..time.end;
    let most_details = MOST_DETAILS.min(MOST_DETAILS_IN_ALL_ROWS / members.len());
    let late = late_ranks(scene, step);
    let mut rows = Vec::new();
    for (members, cells) in members.iter().zip(std::mem::take(&mut bands.cells)) {
        let mut row = row(scene, members, cells.into(), &late);
        let mut python = Vec::new();
        let mut spans = Vec::new();
        if let [member] = &members[..] {
            python = python_calls(scene, member.process, shown.clone())?;
            spans = span_calls(scene, member.process, shown.clone())?;
            row.host_bars = host_lane::host_bars(scene, member, shown.clone(), ruler)?;
            row.gaps = gaps::gaps(scene, member, shown.clone(), most_details, ruler)?;
            row.python = host_lane::stack_bars(&python, most_details, ruler, &mut texts);
            row.spans = host_lane::stack_bars(&spans, most_details, ruler, &mut texts);
            row.lacks_calls = python.len().max(spans.len()) > most_details;
            row.memory = extras.memory(scene, member, ruler);
            row.flops = extras.flops(scene, member, ruler);
        }
        rows.push(DrawnRow { row, first_member: members[0], python, spans });
    }

    let picker = Picker { scene, itemizer: &itemizer, bands: &bands, rows: &rows, texts: &texts, ruler };
    let mut evidence = Vec::new();
    for topic in topics {
        evidence.push(topic.as_ref().map_or(Ok(None), |topic| picker.pick(topic))?);
    }

    let mut left_out = Vec::new();
    if members.iter().any(|row| row.len() > 1) {
        left_out.push(FOLDED);
    }
    if itemizer.joins_short_work() {
        left_out.push(JOINED);
    }
    if rows.iter().any(|drawn| drawn.row.lacks_calls) {
        left_out.push(CUT_STACKS);
    }
    let described = scene.job.step(step);
    let view = Step {
        step: described.number.0,
        steady: described.steady,
        has_operators: described.has_operators,
        duration_ns: length(&time).0,
        tick_ns: ruler.tick.0,
        start,
        end,
        texts: texts.list.into(),
        bands: bands.bands.into(),
        rows: rows.into_iter().map(|drawn| drawn.row).collect(),
        messages: bands.messages,
        path: path::critical_path(scene, step, &members, ruler)?,
        ghosts: extras.ghosts(scene, step, &members, ruler),
        flow,
        leaves,
        evidence,
    };
    Ok((view, left_out))
}

/// A row with only its cells yet.
fn row<'a>(scene: &Scene<'a>, members: &[Member], cells: Vec<Cell>, late: &BTreeSet<RankNumber>) -> Row<'a> {
    let host = scene.host(members[0].process);
    let share_host = members.iter().all(|member| scene.host(member.process) == host);
    Row {
        label: ranks_in_words(members.iter().map(|member| member.rank)),
        ranks: members.iter().map(|member| member.rank.0).collect(),
        stage: scene.has_stages().then_some(members[0].stage),
        host: if share_host { host } else { None },
        late: members.iter().filter(|member| late.contains(&member.rank)).count() * 2 > members.len(),
        wait_ns: members.iter().map(|member| member.waiting.wait.0).max().unwrap_or_default(),
        cells,
        host_bars: Vec::new(),
        gaps: Vec::new(),
        python: Vec::new(),
        spans: Vec::new(),
        lacks_calls: false,
        memory: Vec::new(),
        flops: Vec::new(),
    }
}

fn late_ranks(scene: &Scene, step: JobStepIndex) -> BTreeSet<RankNumber> {
    let members = scene.members(step);
    let number = scene.job.step(step).number;
    let findings = scene.analysis.stragglers.findings.iter();
    let in_step = findings.filter(|finding| finding.steps.binary_search(&number).is_ok());
    let named: BTreeSet<_> = in_step.flat_map(|finding| finding.ranks.iter().copied()).collect();
    // Ranks that take turns are all named, and only some are late in any one step.
    if !named.is_empty() && named.len() * 2 <= members.len() {
        return named;
    }
    if !scene.job.doubts().is_empty() || (scene.has_stages() && named.is_empty()) {
        return BTreeSet::new();
    }
    let blames = members.iter().map(|member| (member.rank, member.waiting.blame));
    marey_diagnose::late_ranks(blames, scene.duration(step)).into_iter().collect()
}
