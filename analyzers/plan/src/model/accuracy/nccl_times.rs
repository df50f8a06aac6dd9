//! A link that is fitted to three sizes, against NCCL's times for other sizes and more ranks (microsoft/vidur, MIT).

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::data::{data_path, read_rows};
use crate::base::{Bytes, Strategy, Time, mean};
use crate::measure::Reach;
use crate::model::doubts::transfer_bounds;
use crate::model::link::{Link, Sample, Traffic};

/// What a job's own trace might hold: a loss, and buckets of two sizes.
const SEEN_BYTES: [i64; 3] = [1 << 11, 1 << 20, 25 << 20];
const LARGE_BYTES: i64 = 1 << 22;

#[test]
#[ignore = "a benchmark"]
fn other_sizes_and_more_ranks() {
    println!("machine, operation, GPUs in a node: fitted on ranks -> predicted for ranks, error from 4 MiB up");
    let mut paths: Vec<_> = data_path("collectives").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let mut other_sizes = Vec::new();
    let mut more_ranks = Vec::new();
    let mut all_held = Vec::new();
    for path in paths {
        let name = path.file_name().unwrap().to_str().unwrap().trim_end_matches(".csv.gz");
        let (machine, op) = name.split_once('-').unwrap();
        let runs = read_runs(&path);
        for (&fitted, fitted_times) in &runs {
            for (&asked, real_times) in &runs {
                let Some(reach) = common_link(fitted, asked) else { continue };
                let call = if op == "send_recv" { "send" } else { op };
                let link = fit(call, fitted.ranks, fitted_times, reach);
                let ratios = ratios(link, call, asked.ranks, real_times);
                let miss = mean(ratios.iter().map(|ratio| (ratio - 1.0).abs()));
                let is_from_a_pair = reach == Reach::WithinNode && fitted.ranks == 2 && asked.ranks > 2;
                let bounds = transfer_bounds(fitted.ranks, asked.ranks, is_from_a_pair);
                let held =
                    mean(ratios.iter().map(|ratio| f64::from((bounds.low..=bounds.high).contains(&ratio.recip()))));
                all_held.push(held);
                println!(
                    "{machine}, {op}, {}: {} -> {}, {:.0}%, mean ratio {:.2}, interval held {:.0}%",
                    fitted.width,
                    fitted.ranks,
                    asked.ranks,
                    100.0 * miss,
                    mean(ratios),
                    100.0 * held
                );
                let misses = if asked.ranks == fitted.ranks { &mut other_sizes } else { &mut more_ranks };
                misses.push(miss);
            }
        }
    }
    println!("the interval held for {:.0}% of the sizes", 100.0 * mean(all_held));
    for (kind, misses) in [("other sizes", other_sizes), ("more ranks", more_ranks)] {
        let worst = misses.iter().copied().fold(0.0, f64::max);
        println!("{kind}: {} cases, mean {:.1}%, worst {:.0}%", misses.len(), 100.0 * mean(misses), 100.0 * worst);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    ranks: i64,
    /// How many of the ranks are on each node.
    width: i64,
}

/// By the bytes of a call.
type Times = BTreeMap<i64, Time>;

fn read_runs(path: &Path) -> BTreeMap<Group, Times> {
    #[derive(Deserialize)]
    struct Row {
        num_workers: i64,
        devices_per_node: i64,
        size: i64,
        #[serde(alias = "time_stats.all_reduce.median", alias = "time_stats.send_recv.median")]
        median_ms: f64,
    }
    let mut runs = BTreeMap::<Group, Times>::new();
    for row in read_rows::<Row>(path) {
        let group = Group { ranks: row.num_workers, width: row.devices_per_node };
        runs.entry(group).or_default().insert(row.size, Time(row.median_ms * 1e6));
    }
    runs
}

/// The link that both groups use, if the one asked about is no smaller.
fn common_link(fitted: Group, asked: Group) -> Option<Reach> {
    if asked.ranks < fitted.ranks {
        None
    } else if fitted.ranks == fitted.width && asked.ranks == asked.width {
        Some(Reach::WithinNode)
    } else if fitted.ranks > fitted.width && asked.width == fitted.width {
        Some(Reach::BetweenNodes)
    } else {
        None
    }
}

fn fit(op: &str, ranks: i64, times: &Times, reach: Reach) -> Link {
    let samples = SEEN_BYTES.map(|wanted| {
        let (&size, &length) = times.iter().min_by_key(|&(size, _)| (size - wanted).abs()).unwrap();
        Sample { traffic: Traffic::new(op, ranks, Bytes::from(size), Strategy::Ring), length }
    });
    Link::fit(&samples, Link::usual(true, reach)).unwrap()
}

/// The predicted time over the real one, for each large size.
fn ratios(link: Link, op: &str, ranks: i64, real_times: &Times) -> Vec<f64> {
    let predicted = |size: i64| link.price(Traffic::new(op, ranks, Bytes::from(size), Strategy::Ring)).total();
    real_times.range(LARGE_BYTES..).map(|(&size, &real)| Time::from(predicted(size)) / real).collect()
}
