"""Counts what a computation keeps."""

import torch


def saved_bytes(module, *inputs):
    """The bytes that a forward pass saves for the backward, apart from the parameters."""
    parameters = {p.untyped_storage().data_ptr() for p in module.parameters()}
    storages = {}

    def record(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameters:
            storages[storage.data_ptr()] = storage  # Held, so that no address is used twice.

    with torch.autograd.graph.saved_tensors_hooks(record, lambda _: None):
        module(*inputs)
    return sum(storage.nbytes() for storage in storages.values())
