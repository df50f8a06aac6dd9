use marey_format::Trace;
use marey_format::internal::*;

use crate::common::*;

fn folder_of(processes: Vec<(Process, i64)>) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (process, step_count) in processes {
        write_closed(folder.path(), process, step_count);
    }
    folder
}

/// The names in each attempt, and whether its ranks are in doubt.
fn attempts(processes: Vec<Process>) -> Vec<(String, bool)> {
    let folder = folder_of(processes.into_iter().map(|process| (process, 1)).collect());
    let mut found = Vec::new();
    while let Ok(trace) = Trace::open_attempt(folder.path(), found.len()) {
        let names: Vec<_> = trace.processes().iter().map(|process| process.name.as_str()).collect();
        found.push((names.join(" "), trace.warnings().iter().any(|warning| warning.contains("swapped"))));
    }
    found
}

fn sure(names: &[&str]) -> Vec<(String, bool)> {
    names.iter().map(|&names| (names.to_owned(), false)).collect()
}

/// Jobs `a` and `b` of two ranks each, on one port. Their ranks start in the order that invites a swap.
fn side_by_side(host_of: fn(&str) -> &str) -> Vec<Process> {
    let rank = |(order, name): (usize, &str)| Process {
        host: Some(host_of(name).to_owned()),
        world_size: Some(2),
        rendezvous: Some("one port".to_owned()),
        started_ns: Some(RankTime(order as i64)),
        ..process(name, name[1..].parse().unwrap(), (0, 100))
    };
    ["a1", "b0", "b1", "a0"].into_iter().enumerate().map(rank).collect()
}

#[test]
fn jobs_on_their_own_hosts_are_not_mixed() {
    assert_eq!(attempts(side_by_side(|name| &name[..1])), sure(&["a0 a1", "b0 b1"]));
}

#[test]
fn jobs_across_hosts_are_told_apart_by_their_stores_or_else_doubted() {
    let mut processes = side_by_side(|name| name);
    let doubts: Vec<_> = attempts(processes.clone()).into_iter().map(|(_, is_doubted)| is_doubted).collect();
    assert_eq!(doubts, [true, true]);
    for process in &mut processes {
        process.store_id = Some(process.name[..1].to_owned());
    }
    assert_eq!(attempts(processes), sure(&["a0 a1", "b0 b1"]));
}

fn with_pid(pid: u32, ancestors: &[u32], process: Process) -> Process {
    Process {
        os_process: Some(OsProcess { pid, ..OsProcess::default() }),
        ancestors: ancestors.iter().map(|pid| format!("{pid}:0")).collect(),
        ..process
    }
}

fn of_two(name: &str, rank: i32, start_s: i64) -> Process {
    Process { world_size: Some(2), ..process(name, rank, (start_s, 100)) }
}

#[test]
fn a_child_joins_its_parents_attempt_only_as_another_rank_of_the_same_job() {
    let (parent, peer) = (with_pid(1, &[], of_two("parent", 0, 2)), with_pid(2, &[1], of_two("peer", 1, 0)));
    let helper = with_pid(3, &[1], of_two("helper", 0, 1));
    assert_eq!(attempts(vec![parent, peer, helper]), sure(&["parent peer", "helper"]));

    let launcher = with_pid(1, &[], process("launcher", 0, (0, 100)));
    let (first, second) = (with_pid(2, &[1], of_two("r1", 1, 1)), with_pid(3, &[1], of_two("r0", 0, 2)));
    assert_eq!(attempts(vec![launcher, first, second]), sure(&["launcher", "r0 r1"]));
}

#[test]
fn a_child_is_the_job_if_it_trains_longer_or_goes_on_from_its_parent() {
    let opened = |child_steps, resumed| {
        let parent = with_pid(1, &[], process("parent", 0, (0, 100)));
        let child = with_pid(2, &[1], Process { resumed, ..process("child", 0, (50, 60)) });
        Trace::open(folder_of(vec![(parent, 10), (child, child_steps)]).path()).unwrap().attempt()
    };
    assert_eq!([opened(5, false), opened(20, false), opened(5, true)], [0, 1, 1]);
}
