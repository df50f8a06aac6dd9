"""Recording: the half of the package that runs inside a user's job.

It raises nothing into the job, and shows nothing to PyTorch's tracers. It needs only `_common`; the other folders are
loaded when the job calls `Recording.stragglers`, and not before.

- `api`, `spans` and `autostart` are the ways in. `sources` starts a session and attaches everything that feeds it.
- `session` holds the native recorder and marks the steps. `numbering` numbers them, and is pure.
- `pytorch/`, `targets`, `endings` and `forks` hook into the job, and report to the session.
- `patching`, `import_hooks`, `tracers` and `failures` are the tools that hooks are made with.
"""
