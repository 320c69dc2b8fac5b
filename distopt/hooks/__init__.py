"""Communication hooks for torch's ``DistributedDataParallel``, under torch's names."""

from distopt.hooks.compress import bf16_compress_hook, fp16_compress_hook
from distopt.hooks.error_feedback import ErrorFeedbackState, bf16_error_feedback_hook
from distopt.hooks.plain import allreduce_hook
from distopt.hooks.post_local import PostLocalSGDState, post_localSGD_hook
from distopt.hooks.wrappers import bf16_compress_wrapper, fp16_compress_wrapper

__all__ = [
    "ErrorFeedbackState",
    "PostLocalSGDState",
    "allreduce_hook",
    "bf16_compress_hook",
    "bf16_compress_wrapper",
    "bf16_error_feedback_hook",
    "fp16_compress_hook",
    "fp16_compress_wrapper",
    "post_localSGD_hook",
]
