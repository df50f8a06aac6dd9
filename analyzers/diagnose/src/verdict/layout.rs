//! The one layout of a diagnosis: which statements it makes, in which order, and under which words.

use crate::model::{Bottleneck, Card, Finding, Stragglers, Topic, Verdict};

/// `text` is that of a lasting change in the step time.
pub(crate) fn change_card(text: &str) -> Card {
    Card::new(Topic::Change, "Changed", text)
}

pub(crate) fn straggler_card(finding: &Finding) -> Card {
    Card {
        evidence: finding.evidence.iter().map(|evidence| evidence.text.clone()).collect(),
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

/// The two largest.
pub(crate) fn bottleneck_cards(bottlenecks: &[Bottleneck]) -> Vec<Card> {
    let card = |(bottleneck, lead): (&Bottleneck, _)| Card {
        advice: Some(bottleneck.advice),
        ..Card::new(Topic::Bottleneck, lead, &bottleneck.text)
    };
    bottlenecks.iter().zip(["Bottleneck", "Also"]).map(card).collect()
}
