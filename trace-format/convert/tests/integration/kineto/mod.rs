//! torch.profiler's files, through a whole import.

mod common;
mod damage_costs_at_most_its_event;
mod files_become_ranks;
mod large_files_read_like_small_ones;
mod rows_are_joined_up;
