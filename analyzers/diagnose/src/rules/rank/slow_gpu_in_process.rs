//! `slow_device`: One of a process's several GPUs is slower than the others. Leave it out.
//!
//! ```diff
//! -model = nn.DataParallel(model, device_ids=[0, 1, 2, 3])
//! +model = nn.DataParallel(model, device_ids=[0, 1, 2])
//! ```
//!
//! marey compares only the kernels that the GPUs launch equally often and with equal grids.

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error, PeerIndex, PeerStep, Peers, mean, median};
use marey_text::time;

use crate::compare::{DeviceLag, thresholds};
use crate::model::{Persistence, sorted};
use crate::rules::context::Context;
use crate::rules::fault::{Description, Fault, Hardware, RankRule, how_often, since_when};
use crate::rules::lagging::CHECK_THE_GPU;

const MOST_NAMED: usize = 3;

pub(super) struct SlowGpuInProcess;

impl RankRule for SlowGpuInProcess {
    fn detect<'a>(&'a self, context: &'a Context) -> Option<Box<dyn Fault + 'a>> {
        let lags = context.device_lags();
        if lags.is_empty() { None } else { Some(Box::new(SlowGpus { lags })) }
    }
}

struct SlowGpus<'a> {
    /// The worst first. Never empty.
    lags: &'a [DeviceLag],
}

impl Fault for SlowGpus<'_> {
    fn cause(&self) -> &'static str {
        "slow_device"
    }

    fn ranks(&self) -> Vec<PeerIndex> {
        sorted(self.lags.iter().map(|lag| lag.rank))
    }

    fn is_on_device(&self, rank: PeerIndex, device: i32) -> bool {
        self.lags.iter().any(|lag| lag.rank == rank && lag.device == device)
    }

    fn least_gain(&self, peers: &Peers) -> f64 {
        thresholds::for_model_work(peers)
    }

    fn fix(&self, peers: &Peers, chosen: &[PeerIndex], edits: &mut Edits) {
        for lag in self.lags.iter().filter(|lag| chosen.contains(&lag.rank)) {
            for (&step, shared) in &lag.steps {
                let PeerStep { process, profile } = peers[lag.rank].steps[step];
                edits.process(process).device_factors.insert((profile.number, lag.device), shared.factor().recip());
            }
        }
    }

    fn time_lost(&self, _peers: &Peers) -> &'static str {
        "on its slowest GPU"
    }

    fn describe(&self, peers: &Peers) -> Result<Description, Error> {
        let worst = &self.lags[0];
        let steps: Vec<_> = worst.steps.keys().copied().collect();
        let who = name(peers, worst);
        let length = time(Nanos(worst.excess().0 / steps.len() as i64));
        let how_often = how_often(peers, &steps);
        let since = since_when(peers, &steps);
        Ok(Description {
            claim: format!(
                "{who} spends {length} {how_often} more on the same kernels than that process's other GPUs{since}"
            ),
            remedy: "fixing it",
            behind: sorted(self.lags.iter().flat_map(|lag| lag.steps.keys().copied())),
            persistence: Persistence::judge(&steps, peers.step_count()),
            evidence: self.lags.iter().take(MOST_NAMED).map(|lag| evidence(peers, lag)).collect(),
            advice: CHECK_THE_GPU,
            hardware: Hardware::MayBeAtFault,
        })
    }
}

fn name(peers: &Peers, lag: &DeviceLag) -> String {
    format!("GPU {} of rank {}", lag.device, peers[lag.rank].number)
}

fn evidence(peers: &Peers, lag: &DeviceLag) -> String {
    let own = time(mean(lag.steps.values().map(|shared| shared.own)));
    let other = time(mean(lag.steps.values().map(|shared| shared.other)));
    let other_device = median(lag.steps.values().map(|shared| shared.other_device)).unwrap_or_default();
    format!("{}: {own} in kernels that take {other} on GPU {other_device}, with equal grids", name(peers, lag))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::{Kernel, Nanos, Table};

    use crate::testing::{findings, on_gpus};

    #[test]
    fn the_slower_of_two_gpus_is_named() {
        let mut job = on_gpus(&["kernels 10 2, sync"]);
        let tables = &mut job[0].tables;
        let grid = Some(tables.names.intern("[8, 1, 1]"));
        let names = [tables.names.intern("gemm"), tables.names.intern("softmax")];
        let rows: Vec<_> = tables.kernels.rows().collect();
        tables.kernels.truncate(0);
        for (row, name) in rows.into_iter().zip(names.into_iter().cycle()) {
            let slow = Kernel { name, grid, ..row };
            tables.kernels.push(slow);
            tables.kernels.push(Kernel { device: Some(5), duration_ns: Some(Nanos::from_millis(1)), ..slow });
        }
        let expected = expect![[r#"
            slow_device: GPU 0 of rank 0 spends 10 ms a step more on the same kernels than that process's other GPUs; fixing it takes the average step from 20 to 10 ms
            - GPU 0 of rank 0: 20 ms in kernels that take 10 ms on GPU 5, with equal grids
            - behind in steps 1-10, of 10 steady steps
            - rank 0 runs on GPU 0 of host node"#]];
        expected.assert_eq(&findings(job));
    }
}
