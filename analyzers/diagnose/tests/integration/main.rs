//! The diagnoses, through the public API. One binary holds them all, since each binary is compiled and linked anew.

mod absurd_values_do_no_harm;
mod changes_are_told_from_noise;
mod gpu_jobs_are_diagnosed;
mod hangs_are_traced_to_their_root;
mod lasting_changes_are_explained;
mod no_answer_is_confident_and_wrong;
mod stragglers_are_named;
mod tables_add_up;
mod totals_follow_their_definition;
