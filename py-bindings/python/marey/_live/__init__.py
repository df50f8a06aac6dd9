"""Questions to a job while it runs: the verdict from inside it, and `watch` and `capture` from outside.

It takes a native recorder or a folder, and knows nothing of sessions or of the hooks into PyTorch.
"""
