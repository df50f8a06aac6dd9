//! Requests for collectives, until the launch or the worker thread that carries each one turns up.

use std::collections::VecDeque;

use marey_format::internal::{Collective, NameId, Span, words};

use crate::stage::Call;

/// Far more than can be in flight. Some are never carried, such as those of a group of one.
const REMEMBERED: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct CallId(usize);

#[derive(Default)]
pub(super) struct Calls {
    recent: VecDeque<Request>,
    /// How many calls came before those.
    forgotten: usize,
    /// No call before this one is still waiting for a worker.
    first_waiting: usize,
    /// Sends and receives since the last launch. In a batch, they are launched together after the last has returned.
    batch: Vec<CallId>,
    /// The operator or annotation that the latest of them was asked for in.
    around_batch: Option<NameId>,
}

struct Request {
    call: Call,
    is_carried: bool,
}

impl Request {
    fn waits_for_worker(&self) -> bool {
        !self.is_carried && !self.call.is_on_device
    }
}

impl Calls {
    /// Notes a span that asks for a collective. One inside another only adds to what is known of that.
    pub(super) fn note(
        &mut self,
        enclosing: Option<CallId>,
        operator: Option<NameId>,
        span: &Span,
        facts: &Call,
    ) -> CallId {
        if let Some(id) = enclosing
            && let Some(request) = self.get(id)
        {
            request.call = request.call.or(facts);
            return id;
        }
        let id = CallId(self.forgotten + self.recent.len());
        let row = Collective { launch_ns: Some(span.start_ns), thread: span.thread, ..facts.row };
        self.recent.push_back(Request { call: Call { row, ..*facts }, is_carried: false });
        if self.recent.len() > REMEMBERED {
            self.recent.pop_front();
            self.forgotten += 1;
            self.batch.retain(|id| id.0 >= self.forgotten);
        }
        if matches!(row.op, words::SEND | words::RECV) {
            self.batch.push(id);
            self.around_batch = operator;
        }
        id
    }

    /// What an API call carries, if it launches a communication kernel.
    #[inline]
    pub(super) fn launch(&mut self, enclosing: Option<CallId>, operator: Option<NameId>, span: &Span) -> Vec<Call> {
        let enclosing = enclosing.and_then(|id| self.get(id)).map(|Request { call, is_carried }| {
            *is_carried |= call.is_on_device;
            *call
        });
        match enclosing {
            Some(call) if call.row.op == words::UNKNOWN => {
                let carried = self.take_batch(group_of(&call), span);
                if carried.is_empty() { vec![call] } else { carried }
            }
            Some(call) => vec![call],
            // Before 2.3, PyTorch launched a batch right after its last message, and inside no span of its own.
            None if !self.batch.is_empty() && operator == self.around_batch => {
                self.take_batch(Collective::default(), span)
            }
            None => Vec::new(),
        }
    }

    /// The messages of this launch's thread that nothing has carried yet.
    fn take_batch(&mut self, group: Collective, launch: &Span) -> Vec<Call> {
        let mut carried = Vec::new();
        for id in std::mem::take(&mut self.batch) {
            match self.get(id) {
                Some(Request { call, is_carried: is_carried @ false }) if call.row.thread == launch.thread => {
                    *is_carried = true;
                    carried.push(call.or(&Call { row: group, ..Call::new(words::UNKNOWN) }));
                }
                Some(Request { is_carried: false, .. }) => self.batch.push(id),
                _ => {}
            }
        }
        carried
    }

    /// Gloo's workers take calls in order, but two of them may start in the other order, which sizes can show.
    pub(super) fn run_on_host(&mut self, span: &Span, work: &Call) -> Call {
        let mut first = self.first_waiting.saturating_sub(self.forgotten);
        first += self.recent.range(first..).take_while(|request| !request.waits_for_worker()).count();
        self.first_waiting = self.forgotten + first;

        // Gloo does a reduce-scatter as an all-reduce.
        let fits = |op| op == work.row.op || (op == words::REDUCE_SCATTER && work.row.op == words::ALL_REDUCE);
        let waiting = (first..self.recent.len()).filter(|&index| self.recent[index].waits_for_worker());
        let mut candidates = waiting.filter(|&index| fits(self.recent[index].call.row.op));
        let has_its_size = |&index: &usize| self.recent[index].call.elements == work.elements;
        let call = match candidates.clone().take(4).find(has_its_size).or(candidates.next()) {
            Some(index) => {
                self.recent[index].is_carried = true;
                self.recent[index].call.or(work)
            }
            None => *work,
        };
        Call { row: Collective { start_ns: Some(span.start_ns), duration_ns: span.duration_ns, ..call.row }, ..call }
    }

    #[inline]
    fn get(&mut self, id: CallId) -> Option<&mut Request> {
        self.recent.get_mut(id.0.checked_sub(self.forgotten)?)
    }
}

fn group_of(batch: &Call) -> Collective {
    Collective { group_name: batch.row.group_name, communicator: batch.row.communicator, ..Collective::default() }
}
