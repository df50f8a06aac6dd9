//! All the processes in a trace's folder, as attempts. This is the only place that tells attempts apart or chooses one.
//!
//! `listing` finds the processes, `grouping` sorts them into attempts, `relations` compares two attempts by their
//! descriptions, and `choice` says which one is meant when the user names none.

pub(crate) mod choice;
mod grouping;
mod listing;
mod relations;

pub(crate) use listing::Folder;
