"""Opening and analysing a trace."""
