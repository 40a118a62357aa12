"""Tells the tensors whose memory a kernel may read.

PyTorch has many that are more, or less, than their memory: zeros without any, fake and batched
ones, subclasses, and whatever it adds next. Each has a dispatch key, or a mode, that says so. So a
tensor is plain if it has no keys but those of a new one, and no mode is active.
"""

import functools
import operator

import torch
from torch.autograd import forward_ad

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Tensor

_FEATURE = "A fused gradient"
_keys_of = private("torch._C", "_dispatch_keys", _FEATURE)
_active_keys = private("torch._C", "_dispatch_tls_local_include_set", _FEATURE)
_under_torch_func = private("torch._C", "_are_functorch_transforms_active", _FEATURE)
_KeySet = private("torch._C", "DispatchKeySet", _FEATURE)
_Key = private("torch._C", "DispatchKey", _FEATURE)
_HOOKS = (_keys_of, _active_keys, _under_torch_func, _KeySet, _Key)
MISSING = next((hook.reason for hook in _HOOKS if not hook), None)

_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_PLAIN_KEYS = (
    "CPU", "CUDA", "MPS", "XPU", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "AutocastMPS",
    "AutocastXPU", "ADInplaceOrView", "BackendSelect",
)  # fmt: skip


def _other_keys() -> int:
    """As a mask of bits."""
    keys = (_KeySet(getattr(_Key, name)) for name in _PLAIN_KEYS if hasattr(_Key, name))
    return ~functools.reduce(operator.or_, keys).raw_repr()


_OTHER_KEYS = 0 if MISSING else _other_keys()


def are_plain(*tensors: Tensor) -> bool:
    """Whether each is its own memory and nothing else, and nothing watches the ops on it."""
    if MISSING or _under_torch_func():
        return False
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        return False
    if torch.compiler.is_compiling():  # The graph calls the kernel later, on real tensors.
        return True
    if _active_keys().raw_repr() & _OTHER_KEYS:
        return False
    if any(_keys_of(tensor).raw_repr() & _OTHER_KEYS for tensor in tensors):
        return False
    # Outside a level of forward mode there are no dual numbers, and asking each tensor is slow.
    if getattr(forward_ad, "_current_level", 0) < 0:
        return True
    return all(forward_ad.unpack_dual(tensor).tangent is None for tensor in tensors)
