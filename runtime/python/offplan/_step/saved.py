"""What autograd holds in place of a tensor that it saves for backward."""

from __future__ import annotations

import weakref

from torch import Tensor, nn

from offplan._memory.buffers import Buffer
from offplan._torch import tensors as _private


class Saved:
    """Keeps the tensor itself, with its shape and strides; only its storage moves."""

    __slots__ = ("__weakref__", "attributes", "buffer", "label", "original", "tensor", "version")

    def __init__(self, tensor: Tensor, buffer: Buffer | None, label: str, weight: bool) -> None:
        self.buffer, self.label, self.version = buffer, label, _private.version(tensor)
        # An output refers to the node that saves it, so keeping it as it is would make a cycle that nothing collects.
        self.tensor = tensor if weight else tensor.detach()
        self.attributes = None if weight else vars(tensor)
        self.original = weakref.ref(tensor) if not weight and tensor.is_leaf else None
        if buffer is not None and not weight:
            buffer.saved_by(self)

    def checked(self) -> Tensor:
        """Autograd leaves this check to whoever hooks saved tensors."""
        if _private.version(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{self.tensor.type()} {list(self.tensor.shape)}] is at version {_private.version(self.tensor)}; "
                f"expected version {self.version} instead."
            )
        original = None if self.original is None else self.original()
        return self.tensor if original is None else original  # The script may have assigned to a buffer's `.data`.

    def as_saved(self, unpacked: Tensor) -> Tensor:
        """Autograd wraps what a hook returns in a new tensor, which lacks the attributes that the script had set."""
        if _private.storage_key(unpacked) != _private.storage_key(self.tensor):
            return unpacked
        if self.attributes is None:
            return self.tensor
        vars(unpacked).update(self.attributes)
        return unpacked


def is_trainable_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def is_weight(tensor: Tensor) -> bool:
    """Autograd keeps these as they are, so backward sees it if the script assigns to their `.data`."""
    return tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, nn.Parameter))
