//! One step, as the Marey graph and the execution flow show it. Nothing here knows the run as a whole.
//!
//! `items` lists what each rank did, `bands` lines that up across the ranks, and `flow` arranges it as a tree.
//! `host_lane`, `path` and `extras` give what lies beside the bands and on top of them.

mod bands;
mod extras;
mod flow;
mod host_lane;
mod items;
mod path;
mod scale;

use std::collections::BTreeSet;

use marey_graph::{Error, JobStepIndex, RankNumber};

use crate::data::{Cell, Row, Step};
use crate::scene::{Member, Scene, marey_rows, ranks_in_words};
use bands::Bands;
pub(crate) use extras::Extras;
use items::Itemizer;
use scale::{Ruler, Texts};

const FOLDED: &str = "The Marey graph folds ranks into rows, which show their median and envelope, and no host, memory \
                      or FLOP/s. The most blamed ranks keep rows of their own.";
const JOINED: &str = "Steps with very many operations have the short ones joined.";

/// The view of a step, and sentences on what it leaves out.
pub(crate) fn draw_step<'a>(
    scene: &'a Scene<'a>,
    extras: &Extras,
    step: JobStepIndex,
) -> Result<(Step<'a>, Vec<&'static str>), Error> {
    let time = scene.job.baseline().step_time(step);
    let ruler = Ruler::new(&time);
    let mut texts = Texts::default();
    let members = marey_rows(scene, step);
    let itemizer = Itemizer::new(scene, step, &members)?;
    let mut bands = Bands::new(&itemizer, &members, ruler, &mut texts)?;
    let flow = flow::lanes(scene, step, &itemizer, &mut bands, ruler)?;

    let end = ruler.at(time.end).max(1);
    // With no collective to hold it, a rank may be any distance ahead.
    let start = bands.cells.iter().flatten().map(|cell| cell.start).min().unwrap_or(0).clamp(-end / 2, 0);
    let late = late_ranks(scene, step);
    let mut rows = Vec::new();
    for (members, cells) in members.iter().zip(bands.cells) {
        let mut row = row(scene, members, cells.into(), &late);
        if let [member] = &members[..] {
            row.host_bars = host_lane::host_bars(scene, member, ruler.moment(start)..time.end, ruler, &mut texts)?;
            row.memory = extras.memory(scene, member, ruler);
            row.flops = extras.flops(scene, member, ruler);
        }
        rows.push(row);
    }

    let mut left_out = Vec::new();
    if members.iter().any(|row| row.len() > 1) {
        left_out.push(FOLDED);
    }
    if itemizer.joins_short_work() {
        left_out.push(JOINED);
    }
    let described = scene.job.step(step);
    let view = Step {
        step: described.number.0,
        steady: described.steady,
        has_operators: described.has_operators,
        tick_ns: ruler.tick.0,
        start,
        end,
        texts: texts.list.into(),
        bands: bands.bands.into(),
        rows,
        messages: bands.messages,
        path: path::critical_path(scene, step, &members, ruler)?,
        ghosts: extras.ghosts(scene, step, &members, ruler),
        flow,
    };
    Ok((view, left_out))
}

/// A row with no host lane, memory or FLOP/s yet.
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
