//! Both ends of a task for an engine such as Ray. The engine sees only bytes.

use marey_format::internal::{Engine, TaskKind, Ticket};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::process::{Loaded, rebuild_detail};
use crate::base::{Cores, Error, ProcessIndex};
use crate::edit::Edits;
use crate::rank::graph::Keep;

/// Enough to outweigh the cost of a task, and few enough to spread a job over a cluster.
const MOST_ORDERS_PER_TASK: usize = 32;
const FEWEST_TASKS: usize = 16;

/// What to do with one process. A task is a list of these.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub ticket: Ticket,
    pub request: Request,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The answer is a [`Loaded`].
    Load { index_in_trace: usize },
    /// The answer is a skeleton.
    Reduce { process: ProcessIndex, node_count: usize, edits: Box<Edits> },
}

/// The sender's end. It hands over the answers one at a time and in order, so that each can be made smaller at once.
pub(super) fn run_orders<Answer: DeserializeOwned>(
    engine: &dyn Engine,
    orders: Vec<Order>,
    mut receive: impl FnMut(Answer),
) -> Result<(), Error> {
    let orders_per_task = orders.len().div_ceil(FEWEST_TASKS).clamp(1, MOST_ORDERS_PER_TASK);
    let tasks = orders.chunks(orders_per_task).map(encode).collect::<Result<_, _>>()?;
    drop(orders);
    for outcome in engine.run(TaskKind::Reduction, tasks).map_err(Error::Engine)? {
        for answer in decode::<Vec<Vec<u8>>>(&outcome)? {
            receive(decode(&answer)?);
        }
    }
    Ok(())
}

/// A worker's end.
pub fn run_task(task: &[u8]) -> Result<Vec<u8>, Error> {
    let mut answers = Vec::new();
    for Order { ticket, request } in decode::<Vec<Order>>(task)? {
        let recording = ticket.read_times()?;
        answers.push(match request {
            Request::Load { index_in_trace } => encode(&Loaded::new(index_in_trace, &recording, Cores::OneEach))?,
            Request::Reduce { process, node_count, edits } => {
                encode(&rebuild_detail(&recording, node_count)?.reduce(&edits, process, Keep::NeededNodes))?
            }
        });
    }
    encode(&answers)
}

fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    postcard::to_stdvec(value)
        .map_err(|_| Error::Engine("a task cannot be sent; the trace's path must be UTF-8".to_owned()))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes)
        .map_err(|error| Error::Engine(format!("a task cannot be read ({error}); all nodes need the same marey")))
}
