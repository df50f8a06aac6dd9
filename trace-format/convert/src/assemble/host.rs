//! The sweep through the host's rows, in order of time, with each thread's open spans.

use marey_format::internal::{NameId, RankTime, Span, words};
use rustc_hash::FxHashMap;

use super::calls::{CallId, Calls};
use super::output::{FirstLaunch, Output};
use crate::base::error::Error;
use crate::stage::{Launch, Launched, Role, TextReader, Timed};

/// A backward pass needs only the forward operators of its own step.
const MAX_FORWARD_OPERATORS: usize = 1 << 18;
/// Far more than any model has. Past it, a module goes by its own name.
const MAX_MODULE_PATHS: usize = 1 << 17;
const MAX_PATH_BYTES: usize = 1 << 10;

/// What a thread is inside.
#[derive(Clone, Copy, Default)]
struct Context {
    operator: Option<NameId>,
    module: Option<NameId>,
    call: Option<CallId>,
    is_backward: bool,
}

#[derive(Clone, Copy)]
struct Open {
    end: RankTime,
    external_id: Option<i64>,
    context: Context,
}

pub(super) struct HostSweep<'a> {
    texts: &'a TextReader,
    /// Innermost last. Only threads that have run something besides API calls are here.
    threads: FxHashMap<Option<i64>, Vec<Open>>,
    /// Some versions give API calls the thread's pthread id, and operators the system's id.
    aliases: FxHashMap<Option<i64>, Option<i64>>,
    /// A module's full path, by its parent's path and its own name.
    paths: FxHashMap<(NameId, NameId), NameId>,
    /// The modules of forward operators by autograd's sequence number: the latest, and those before them.
    forward_modules: [FxHashMap<i64, NameId>; 2],
    calls: Calls,
}

impl<'a> HostSweep<'a> {
    pub(super) fn new(texts: &'a TextReader) -> Self {
        Self {
            texts,
            threads: FxHashMap::default(),
            aliases: FxHashMap::default(),
            paths: FxHashMap::default(),
            forward_modules: Default::default(),
            calls: Calls::default(),
        }
    }

    /// Returns a launch with its correlation id, if this is one.
    #[inline(always)]
    pub(super) fn take(&mut self, item: Timed, output: &mut Output) -> Result<Option<(i64, Launched)>, Error> {
        match item {
            Timed::Span(row, role) if output.admits(row.start_ns, row.duration_ns) => {
                return self.span(row, role, output);
            }
            Timed::Sync(row) if output.admits(row.start_ns, row.duration_ns) => output.sync(row)?,
            Timed::Allocation(row) if output.admits(row.start_ns, None) => output.allocation(row)?,
            Timed::LiveBlock(row) if output.admits(row.start_ns, None) => output.live_block(row)?,
            Timed::ThreadTime(row) if output.admits(row.start_ns, None) => output.thread_time(row)?,
            Timed::DeviceSample(row) if output.admits(row.start_ns, None) => output.device_sample(row)?,
            Timed::StackSample(row) if output.admits(row.start_ns, None) => output.stack_sample(row)?,
            Timed::Collective(row)
                if row.start_ns.or(row.launch_ns).is_none_or(|start| output.admits(start, row.duration_ns)) =>
            {
                output.collective(*row)?;
            }
            _ => {}
        }
        Ok(None)
    }

    #[inline(always)]
    fn span(&mut self, mut row: Span, role: Role, output: &mut Output) -> Result<Option<(i64, Launched)>, Error> {
        if let Role::Verbatim = role {
            return output.span(row).map(|()| None);
        }
        if let Role::Communicates(work) = role {
            return output.call(self.calls.run_on_host(&row, &work)).map(|()| None);
        }
        let end = row.duration_ns.map_or(RankTime(i64::MAX), |duration| row.start_ns + duration);
        row.step = row.step.or(output.step_at(row.start_ns));
        if row.kind == words::API {
            row.thread = self.thread_of_api_call(&row);
        }
        let mut context = self.context_of(&row, end);
        let mut launch = None;
        match role {
            Role::Launch => {
                let Context { operator, module, call, .. } = context;
                let calls = self.calls.launch(call, operator, &row);
                if let Some(correlation) = row.correlation {
                    let first = FirstLaunch { correlation, step: row.step };
                    if correlation > 0 && output.first_launch.is_none_or(|earlier| first < earlier) {
                        output.first_launch = Some(first);
                    }
                    let Span { start_ns: start, step, thread, .. } = row;
                    launch = Some((correlation, Launch { start, end, step, thread, operator, module, calls }));
                }
            }
            Role::Module(name) => context.module = Some(self.path(context.module, name)?),
            Role::Backward => {
                let find = |sequence| self.forward_modules.iter().find_map(|modules| modules.get(&sequence).copied());
                context.module = row.sequence.and_then(find).or(context.module);
                context.is_backward = true;
            }
            Role::Call(call) => context.call = Some(self.calls.note(context.call, context.operator, &row, &call)),
            Role::Plain | Role::Communicates(_) | Role::Verbatim => {}
        }
        row.module = row.module.or(context.module);
        context.module = row.module;
        if !context.is_backward
            && let (Some(sequence), Some(module)) = (row.sequence, row.module)
        {
            if self.forward_modules[0].len() == MAX_FORWARD_OPERATORS {
                self.forward_modules[1] = std::mem::take(&mut self.forward_modules[0]);
            }
            self.forward_modules[0].insert(sequence, module);
        }
        if matches!(row.kind, words::OPERATOR | words::ANNOTATION) {
            context.operator = Some(row.name);
        }
        if row.kind != words::API {
            self.threads.entry(row.thread).or_default().push(Open { end, external_id: row.external_id, context });
        }
        output.span(row)?;
        Ok(launch.map(|(correlation, launch)| (correlation, Launched::Launch(launch))))
    }

    /// Closes the spans of the thread that ended before this one, and returns what the thread is still inside.
    #[inline]
    fn context_of(&mut self, span: &Span, end: RankTime) -> Context {
        let Some(open) = self.threads.get_mut(&span.thread) else { return Context::default() };
        // With whole microseconds, a span of no length may lie on the very end of the one that it is in.
        let is_over = |outer: &Open| outer.end < span.start_ns || (outer.end == span.start_ns && end > outer.end);
        while open.last().is_some_and(is_over) {
            open.pop();
        }
        open.last().map(|outer| outer.context).unwrap_or_default()
    }

    #[inline]
    fn thread_of_api_call(&mut self, call: &Span) -> Option<i64> {
        if self.threads.contains_key(&call.thread) {
            return call.thread;
        }
        if let Some(&thread) = self.aliases.get(&call.thread) {
            return thread;
        }
        // Other versions repeat the correlation id where the operator's id belongs.
        let operator = call.external_id.filter(|&id| id != 0 && Some(id) != call.correlation);
        if operator.is_none() {
            return call.thread;
        }
        let is_the_operator = |open: &Open| open.external_id == operator && open.end >= call.start_ns;
        let Some((&thread, _)) = self.threads.iter().find(|(_, open)| open.iter().any(is_the_operator)) else {
            return call.thread;
        };
        self.aliases.insert(call.thread, thread);
        thread
    }

    fn path(&mut self, parent: Option<NameId>, name: NameId) -> Result<NameId, Error> {
        let Some(parent) = parent else { return Ok(name) };
        if let Some(&path) = self.paths.get(&(parent, name)) {
            return Ok(path);
        }
        let text = format!("{}.{}", self.texts.get(parent)?, self.texts.get(name)?);
        if self.paths.len() == MAX_MODULE_PATHS || text.len() > MAX_PATH_BYTES {
            return Ok(name);
        }
        Ok(*self.paths.entry((parent, name)).or_insert(self.texts.add(text)))
    }
}
