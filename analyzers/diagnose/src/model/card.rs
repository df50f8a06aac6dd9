//! One statement of a diagnosis. The terminal, the page and `watch` all show cards, and so say the same.

use std::fmt::{self, Formatter};

use marey_text::paragraph;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Card {
    pub topic: Topic,
    /// Such as `Straggler` or `Bottleneck`.
    pub lead: &'static str,
    /// A sentence, without its full stop.
    pub text: String,
    /// The costliest places in the code, in words.
    pub places: Vec<String>,
    pub evidence: Vec<String>,
    pub advice: Option<&'static str>,
    /// Code, or nothing.
    pub example: &'static str,
    /// The position of the finding that the card is about.
    pub finding: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// Memory that ran out, or that grows.
    Memory,
    /// A lasting change in the step time.
    Change,
    /// A verdict that names no straggler.
    Verdict,
    Straggler,
    /// A finding in a job whose verdict is inconclusive.
    PossibleStraggler,
    Bottleneck,
    /// What the leading fixes gain together, or why there is none to name.
    Outlook,
}

impl Card {
    pub(crate) fn new(topic: Topic, lead: &'static str, text: &str) -> Self {
        Self {
            topic,
            lead,
            text: text.to_owned(),
            places: Vec::new(),
            evidence: Vec::new(),
            advice: None,
            example: "",
            finding: None,
        }
    }

    pub(crate) fn headline(&self) -> String {
        format!("{}: {}.", self.lead, self.text)
    }

    pub(crate) fn headline_with_place(&self) -> String {
        self.headline() + &self.places.first().map_or(String::new(), |place| format!(" At: {place}."))
    }
}

/// The cards in a terminal, with an empty line between them.
pub(crate) fn write_cards(out: &mut Formatter, cards: &[Card]) -> fmt::Result {
    for (position, card) in cards.iter().enumerate() {
        if position > 0 {
            writeln!(out)?;
        }
        paragraph(out, "", &card.headline())?;
        for (position, place) in card.places.iter().enumerate() {
            paragraph(out, if position == 0 { "  At: " } else { "      " }, place)?;
        }
        for line in &card.evidence {
            paragraph(out, "  - ", line)?;
        }
        if let Some(advice) = card.advice {
            paragraph(out, "  Try: ", advice)?;
        }
        for line in card.example.lines() {
            writeln!(out, "         {line}")?;
        }
    }
    Ok(())
}
