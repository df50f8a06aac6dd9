"""Following a running job."""
