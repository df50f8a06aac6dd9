"""Writes memory snapshots as PyTorch would, from a made-up history of one GPU."""

import pickle

GB = 10**9


def frames(*lines):
    """Each line is `file:line:function`, innermost first."""
    listed = [{"name": "torch::unwind::unwind()", "filename": "??", "line": 0}]
    for text in lines:
        file, line, name = text.split(":", 2)
        listed.append({"name": name, "filename": file, "line": int(line)})
    return listed


class History:
    def __init__(self):
        self.entries, self.live, self.next_address = [], {}, 1 << 40

    def add(self, action, **fields):
        self.entries.append({"action": action, "stream": 0, "time_us": 17 * 10**14 + len(self.entries), **fields})

    def allocate(self, size, stack):
        address, self.next_address = self.next_address, self.next_address + size
        self.live[address] = size, stack
        self.add("alloc", addr=address, size=size, frames=stack)
        return address

    def free(self, address):
        size, stack = self.live.pop(address)
        for action in "free_requested", "free_completed":
            self.add(action, addr=address, size=size, frames=list(stack))

    def fail(self, size, device_free, stack):
        self.add("oom", size=size, device_free=device_free, frames=stack)

    def snapshot(self, reserved, settings=""):
        blocks = [
            {"address": address, "size": size, "requested_size": size, "state": "active_allocated", "frames": stack}
            for address, (size, stack) in self.live.items()
        ]
        segment = {"device": 0, "address": 1 << 40, "total_size": reserved, "segment_type": "large", "blocks": blocks}
        allocator = {"PYTORCH_CUDA_ALLOC_CONF": settings}
        return {"segments": [segment], "device_traces": [self.entries], "allocator_settings": allocator}

    def write(self, path, reserved, settings=""):
        with open(path, "wb") as file:
            pickle.dump(self.snapshot(reserved, settings), file)
        return path
