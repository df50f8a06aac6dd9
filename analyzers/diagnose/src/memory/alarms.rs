//! What `analyze` and `watch` say of memory: that it ran out, or that it grows.

use marey_format::Trace;
use marey_format::internal::Table;
use marey_graph::{Error, Selection};
use marey_text::{bytes, numbered};
use rayon::prelude::*;
use serde::Serialize;

use super::failures::{WHERE_TO_LOOK, explain_kill};
use super::growth::Run;
use super::one_process::measure;
use super::result::{Growth, Leak, OutOfMemory, Pool, RankMemory, Site};
use crate::model::{Card, Topic, sorted};

/// Of the processes that have had an allocation fail, so many are looked into, the earliest first.
const MOST_EXAMINED: usize = 4;
const SHOWN_SITES: usize = 2;
const SHOWN_SAVINGS: usize = 2;

#[derive(Debug, Default, Serialize)]
pub struct Alarms {
    pub out_of_memory: Option<RanOut>,
    pub leak: Option<Leaking>,
}

#[derive(Debug, Serialize)]
pub struct RanOut {
    pub rank: i32,
    #[serde(flatten)]
    failure: OutOfMemory,
    /// In words.
    savings: Vec<String>,
}

/// The figures are of the rank that grows fastest.
#[derive(Debug, Serialize)]
pub struct Leaking {
    pub ranks: Vec<i32>,
    #[serde(flatten)]
    pub growth: Growth,
    #[serde(rename = "where")]
    leaks: Vec<Leak>,
}

/// It reads only `steps`, but for the one or two processes that it then speaks of.
pub(crate) fn find_alarms(trace: &Trace, selection: &Selection) -> Result<Alarms, Error> {
    let processes = trace.processes();
    let chosen = selection.processes(trace)?;
    let mut suspects: Vec<_> =
        chosen.iter().filter_map(|&it| Some((processes[it].failed_allocations.last()?.time_ns, it))).collect();
    suspects.sort_unstable();
    let killed = chosen.iter().copied().filter(|&it| explain_kill(&processes[it], processes, None).is_some());
    let largest_killed = killed.max_by_key(|&it| processes[it].host_memory.map(|host| host.resident_bytes));
    let mut alarms = Alarms::default();
    for process in suspects.into_iter().take(MOST_EXAMINED).map(|(_, process)| process).chain(largest_killed) {
        alarms.out_of_memory = RanOut::of(&measure(trace, process, selection)?.0);
        if alarms.out_of_memory.is_some() {
            break;
        }
    }

    let growth_of = |&process: &usize| {
        let steps = trace.read_table(process, "steps")?.tables.steps;
        let run = Run::new(steps.rows().filter(|row| row.step.is_some_and(|step| selection.has_step(step))));
        Ok(run.growth(&processes[process]).first().map(|growth| (process, growth.bytes_per_step)))
    };
    let recorded = chosen.par_iter().filter(|&&process| processes[process].os_process.is_some());
    let growing: Vec<_> = recorded.map(growth_of).collect::<Result<Vec<_>, Error>>()?.into_iter().flatten().collect();
    if let Some(&(fastest, _)) = growing.iter().max_by(|a, b| a.1.total_cmp(&b.1)) {
        let ranks = sorted(growing.iter().map(|&(process, _)| processes[process].rank));
        alarms.leak = Leaking::of(&measure(trace, fastest, selection)?.0, ranks);
    }
    Ok(alarms)
}

impl Alarms {
    pub(crate) fn cards(&self) -> Vec<Card> {
        self.out_of_memory.iter().map(RanOut::card).chain(self.leak.iter().map(Leaking::card)).collect()
    }
}

impl RanOut {
    pub(super) fn of(memory: &RankMemory) -> Option<Self> {
        let failure = memory.out_of_memory.clone()?;
        let helpful =
            memory.savings.iter().filter(|_| failure.device == memory.device && failure.requested_bytes.is_some());
        let savings = helpful.take(SHOWN_SAVINGS).map(|it| format!("to save {}, {}", bytes(it.saved_bytes), it.text));
        Some(Self { rank: memory.rank, savings: savings.collect(), failure })
    }

    pub(super) fn leave_savings_to_the_list(&mut self) {
        self.savings.clear();
        self.failure.advice = self.failure.advice.trim_end_matches(WHERE_TO_LOOK);
    }

    pub(crate) fn card(&self) -> Card {
        let OutOfMemory { sites, text, evidence, advice, example, .. } = &self.failure;
        Card {
            places: sites.iter().take(SHOWN_SITES).map(Site::in_words).collect(),
            evidence: [&evidence[..], &self.savings].concat(),
            advice: Some(advice),
            example,
            ..Card::new(Topic::Memory, "Out of memory", text)
        }
    }
}

impl Leaking {
    pub(super) fn of(memory: &RankMemory, ranks: Vec<i32>) -> Option<Self> {
        Some(Self { ranks, growth: *memory.growth.first()?, leaks: memory.growing.clone() })
    }

    pub(crate) fn card(&self) -> Card {
        let Growth { pool, bytes_per_step, first_step, last_step, runs_out_at_step } = self.growth;
        let (what, advice, example) = match pool {
            Pool::DeviceTensors => ("the tensors on the GPU grow", self.advice_on_tensors(), KEEP_NUMBERS),
            Pool::HostTensors => ("the tensors on the host grow", self.advice_on_tensors(), KEEP_NUMBERS),
            Pool::Process => (
                "the process's host memory grows",
                "It is not in large tensors. Look for a list or a dictionary that grows with the steps; tracemalloc names its line.",
                "",
            ),
            Pool::Workers => (
                "the memory of the loader's workers grows",
                "Workers copy each page of a Python list or dictionary that they touch. Keep a large index in an array or a \
                 tensor, and bound any cache in the dataset.",
                "",
            ),
        };
        let mut text =
            format!("on {}, {what} by {} a step", numbered("rank", &self.ranks), bytes(bytes_per_step as i64));
        if let Some(step) = runs_out_at_step {
            text += &format!("; if that goes on, memory runs out at about step {}", rounded(step, last_step));
        }
        let in_words = |leak: &Leak| format!("{}, {} a step", leak.site.in_words(), bytes(leak.bytes_per_step as i64));
        Card {
            places: self.leaks.iter().take(SHOWN_SITES).map(in_words).collect(),
            evidence: vec![format!(
                "it rose steadily from step {first_step} to step {last_step}, and had not levelled off"
            )],
            advice: Some(advice),
            example,
            ..Card::new(Topic::Memory, "Memory grows", &text)
        }
    }

    fn advice_on_tensors(&self) -> &'static str {
        if self.leaks.is_empty() {
            return "Look for a list of outputs, or a sum of losses that keeps their graphs. No tracked step shows the line; \
                    `marey capture` asks a running job for some.";
        }
        "Something keeps what that line makes, such as a list of outputs or a sum of losses with their graphs. Keep numbers \
         or a bounded history."
    }
}

const KEEP_NUMBERS: &str = "history.append(loss.item())";

/// Two digits of the steps that are left are all that is known.
fn rounded(step: i64, now: i64) -> i64 {
    let unit = 10_i64.pow(step.saturating_sub(now).max(1).ilog10().saturating_sub(1));
    step / unit * unit
}
