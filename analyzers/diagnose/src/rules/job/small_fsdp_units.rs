//! `small_fsdp_units`: FSDP wraps modules so small that its calls cost more than their bytes. Shard whole blocks.
//!
//! ```diff
//! -for module in linear_layers:
//! +for module in blocks:
//!      fully_shard(module)
//! ```
//!
//! marey looks for 24 or more gathers in a step, most of them of up to 256 KiB. A larger unit takes more memory while
//! it is gathered. The gain is a range.

use marey_format::internal::Nanos;
use marey_graph::{Error, median};
use marey_text::bytes;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "small_fsdp_units", takes_from: &["exposed_communication", "host_code", "host_bound"], detect };

/// A gather of a smaller shard takes about as long as one of no bytes.
const LARGEST_SMALL_SHARD: i64 = 256 << 10;
const FEWEST_GATHERS: usize = 24;
/// So many units are taken to become one.
const MERGED: usize = 4;

const ASSUMPTION: Assumption = Assumption { text: "two to four units become one", sure_share: 0.5 };
const ADVICE: Advice = Advice {
    text: "Shard whole blocks and not single layers. A larger unit takes more memory while it is gathered.",
    example: "for block in model.blocks: fully_shard(block)\nfully_shard(model)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let size = bytes((survey.amount / survey.count.max(1.0)) as i64);
    let claim = format!("FSDP gathers {:.0} shards of about {size} in a step; with larger units", survey.count);
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    let mut hooks: Vec<_> = step.annotations("FSDP::").chain(step.annotations("FullyShardedDataParallel._")).collect();
    let calls_of = |op: &'static str| step.calls.iter().filter(move |(_, call)| &*call.op == op);
    let sizes: Vec<_> = calls_of("all_gather").filter_map(|(_, call)| call.bytes).collect();
    if hooks.is_empty() || sizes.len() < FEWEST_GATHERS || median(sizes.iter().copied()) > Some(LARGEST_SMALL_SHARD) {
        return;
    }
    found.count += sizes.len();
    found.amount += sizes.iter().sum::<i64>() as f64;

    for op in ["all_gather", "reduce_scatter"] {
        let calls: Vec<_> = calls_of(op).collect();
        for merged in calls.chunks(MERGED) {
            let [dropped @ .., (kept, _)] = merged else { continue };
            dropped.iter().for_each(|(index, _)| found.drop_call(*index));
            // The bytes stay, at about 1 GB/s.
            found.lengthen_call(*kept, Nanos(dropped.iter().filter_map(|(_, call)| call.bytes).sum()));
        }
    }
    // The hooks nest.
    hooks.sort_by_key(|(_, time)| time.start);
    let in_hooks: marey_graph::Intervals = hooks.into_iter().map(|(_, time)| time).collect();
    for time in in_hooks.iter() {
        found.shorten_host(time, 1.0 / (MERGED / 2) as f64);
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::{Collective, words};
    use marey_sketch::change_rows;

    use crate::testing::{bottleneck, named, on_cpus};

    fn gathering(bytes: i64) -> String {
        let program = ["load 1, all_reduce 1, work 1"; 32].join(", ");
        let mut job = named(on_cpus(&[&program, &program]), "FSDP::pre_forward");
        for recording in &mut job {
            change_rows(&mut recording.tables.collectives, |row| Collective {
                op: words::ALL_GATHER,
                bytes: Some(bytes),
                ..row
            });
        }
        bottleneck("small_fsdp_units", job)
    }

    #[test]
    fn only_small_shards_are_named() {
        let expected = expect![[r#"
            FSDP gathers 32 shards of about 4.1 kB in a step; with larger units, the average step would go from 96 ms to between 56 ms and 76 ms
            at FSDP::pre_forward, 32 ms
            - this assumes that two to four units become one
            try: Shard whole blocks and not single layers"#]];
        expected.assert_eq(&gathering(4096));
        assert_eq!(gathering(50_000_000), "none");
    }
}
