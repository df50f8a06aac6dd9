//! The one layout of a diagnosis: which statements it makes, in which order, and under which words.

use std::cmp::Reverse;

use marey_format::internal::Nanos;
use marey_graph::TimeKind;
use marey_text::{count, from_to, percent};

use super::priced_candidates::LEADING_FIXES;
use crate::model::{Bottleneck, Card, Finding, Place, Stragglers, Together, Topic, Verdict};

pub(crate) const NOTHING_TO_CHANGE: &str = "Nothing to change";
const SHOWN_PLACES: usize = 2;
/// With more of a step than this in one kind of time that is not computing, a job is not called well tuned.
const MOST_UNEXPLAINED: f64 = 0.2;

/// `text` is that of a lasting change in the step time.
pub(crate) fn change_card(text: &str) -> Card {
    Card::new(Topic::Change, "Changed", text)
}

pub(crate) fn straggler_card(finding: &Finding) -> Card {
    Card {
        evidence: finding.evidence.iter().map(|evidence| evidence.text.clone()).collect(),
        places: places_in_words(&finding.places),
        advice: Some(finding.advice),
        ..Card::new(Topic::Straggler, "Straggler", &finding.text)
    }
}

/// The verdict and its findings. Where there is a straggler, the first finding is the verdict.
pub(crate) fn verdict_cards(result: &Stragglers) -> Vec<Card> {
    let mut cards = match result.verdict {
        Verdict::Stragglers => Vec::new(),
        Verdict::Healthy => vec![Card::new(Topic::Verdict, "Healthy", &result.reason)],
        Verdict::Inconclusive => vec![Card::new(Topic::Verdict, "Inconclusive", &result.reason)],
    };
    for (position, finding) in result.findings.iter().enumerate() {
        let mut card = Card { finding: Some(position), ..straggler_card(finding) };
        if result.verdict != Verdict::Stragglers {
            card.lead = "Possibly";
            card.topic = Topic::PossibleStraggler;
        } else if position > 0 {
            card.lead = "Also";
        }
        cards.push(card);
    }
    cards
}

fn places_in_words(places: &[Place]) -> Vec<String> {
    places.iter().take(SHOWN_PLACES).map(Place::in_words).collect()
}

fn bottleneck_card(bottleneck: &Bottleneck) -> Card {
    Card {
        places: places_in_words(&bottleneck.places),
        evidence: bottleneck.evidence.iter().map(|evidence| evidence.text.clone()).collect(),
        advice: Some(bottleneck.advice),
        example: bottleneck.example,
        ..Card::new(Topic::Bottleneck, "Bottleneck", &bottleneck.text)
    }
}

/// All that `analyze` has found.
pub(crate) struct Diagnosis<'a> {
    pub stragglers: &'a Stragglers,
    pub bottlenecks: &'a [Bottleneck],
    pub together: Option<&'a Together>,
    /// Over the steps after warm-up.
    pub mean_step: Nanos,
    pub mfu: Option<f64>,
    /// The largest kind of time on the critical path apart from computing, with its share.
    pub largest_overhead: Option<(TimeKind, f64)>,
    /// Some steady step shows its operators, so the rules that need them have run.
    pub has_operators: bool,
    /// The rules have not run at all.
    pub has_lost_work: bool,
}

impl Diagnosis<'_> {
    /// The largest gains first, whether of stragglers or of bottlenecks. Then what they gain together, and the verdict.
    pub(crate) fn cards(&self, shows_all: bool) -> Vec<Card> {
        let (findings, verdict): (Vec<_>, Vec<_>) =
            verdict_cards(self.stragglers).into_iter().partition(|card| card.finding.is_some());
        let of_findings = self.stragglers.findings.iter().map(|finding| finding.gain_ns).zip(findings);
        let of_bottlenecks =
            self.bottlenecks.iter().map(|bottleneck| (bottleneck.gain_ns, bottleneck_card(bottleneck)));
        let mut fixes: Vec<_> = of_findings.chain(of_bottlenecks).collect();
        fixes.sort_by_key(|&(gain, _)| Reverse(gain));

        let shown = if shows_all { fixes.len() } else { fixes.len().min(LEADING_FIXES) };
        let rest = fixes.split_off(shown);
        let mut cards: Vec<_> = fixes.into_iter().map(|(_, card)| card).collect();
        let has_fixes = !cards.is_empty();
        cards.extend(self.together_card(rest.iter().filter(|(_, card)| card.finding.is_none()).count()));
        // A straggler is the verdict, so it is never left out.
        cards.extend(rest.into_iter().map(|(_, card)| card).filter(|card| card.finding.is_some()));
        cards.extend(verdict);
        if !has_fixes {
            cards.extend(self.card_without_fixes());
        }
        cards
    }

    fn together_card(&self, unshown: usize) -> Option<Card> {
        let mut sentences = Vec::new();
        if let Some(Together { fixes, gain_ns }) = self.together {
            let which = if fixes.len() == 2 { "both fixes" } else { "the first three fixes" };
            let step = from_to(self.mean_step, self.mean_step - *gain_ns);
            sentences.push(format!("with {which}, the average step would go at best {step}"));
        }
        if unshown > 0 {
            sentences.push(format!("--all shows {}", count(unshown, "more bottleneck")));
        }
        let lead = if self.together.is_some() { "Together" } else { "More" };
        (!sentences.is_empty()).then(|| Card::new(Topic::Outlook, lead, &sentences.join(". ")))
    }

    fn card_without_fixes(&self) -> Option<Card> {
        if self.has_lost_work {
            return None;
        }
        if !self.has_operators {
            let text = "no steady step has its operators, so the model and the code around it were not judged; record a few \
                        steps in full, or ask a running job for them with `marey capture`";
            return Some(Card::new(Topic::Outlook, "Unknown", text));
        }
        if let Some((kind, share)) = self.largest_overhead.filter(|&(_, share)| share > MOST_UNEXPLAINED) {
            let next = match kind {
                TimeKind::Unmatched => "give the files of all ranks, to tell waiting from transfer",
                _ => "`marey critical-path` lists what is in it, and a recording of more steps in full may show more",
            };
            let what = format!("{} of the step is {} time", percent(share), kind.in_words());
            let text = format!("{what}, and no cause that marey knows explains that; {next}");
            return Some(Card::new(Topic::Outlook, "Unknown", &text));
        }
        let mut text = "no cause that marey knows costs 5% of a step".to_owned();
        if let Some(mfu) = self.mfu {
            text += &format!(", and the model's FLOPs use {} of the GPU's rating", percent(mfu));
        }
        Some(Card::new(Topic::Outlook, NOTHING_TO_CHANGE, &text))
    }
}
