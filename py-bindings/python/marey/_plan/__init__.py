"""The planners' arguments and results. The planning itself is done in Rust, but for what needs PyTorch.

`quantities`, `schemas` and `inputs` read what a user gives. `predict`, `layouts`, `elastic`, `place` and `colocate`
each make one request of it, and never import each other. The folder knows nothing of recording.
"""
