//! The edits for `--fix`.

use marey_graph::Edits;

use crate::look::Steps;
use crate::model::Error;
use crate::rules::{Context, JOB_RULES, Remedy};

/// Adds the edits that the rules of these kinds propose. It adds a line of text for each kind, and says in which steps
/// all the edits show.
pub(super) fn fix_kinds(
    context: &Context,
    kinds: &[String],
    edits: &mut Edits,
    lines: &mut Vec<String>,
) -> Result<Steps, Error> {
    let mut seen_in = Steps::All;
    for kind in kinds {
        let Some(rule) = JOB_RULES.iter().find(|rule| rule.kind == kind) else {
            let mut known: Vec<_> = JOB_RULES.iter().map(|rule| rule.kind).collect();
            known.sort_unstable();
            return Err(Error::NoSuchKind { kind: kind.clone(), known: known.join(", ") });
        };
        let Some(candidate) = (rule.detect)(context)? else {
            lines.push(format!("the trace shows no {kind} to fix"));
            continue;
        };
        let Remedy::Edits(fix) = &candidate.remedy else { return Err(Error::NoEditFor(rule.kind)) };
        edits.add_fix(fix);
        if candidate.seen_in == Steps::WithOperators {
            seen_in = Steps::WithOperators;
        }
        lines.push(match candidate.statement.assumption {
            Some(assumption) => format!("{kind} is fixed; this is the best case if {}", assumption.text),
            None => format!("{kind} is fixed"),
        });
    }
    Ok(seen_in)
}
