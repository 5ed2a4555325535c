"""--compile: torch.compile of the encoder for training steps, replayed as CUDA graphs on a GPU.

An eager step is bound by the host's kernel launches. Only the encoder function is compiled, so embeddings, heads,
losses, the optimizer and a method's hooks remain ordinary Python. It is compiled once, with dynamic sizes. A CUDA graph
is recorded for each distinct size, so sizes are rounded up to a multiple of SIZE_MULTIPLE.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.attention import Packing, build_packing
from support.distributed import get_device, print0
from support.errors import UserError, get_first_line
from support.hooks import find_hook_ids

SIZE_MULTIPLE = 128
MIN_COMPILED_STEP_COUNT = 2000  # an estimate of the step count whose time saving equals the compilation time

Encoder = Callable[[Any, Tensor, Packing], tuple[Tensor, Tensor]]  # the signature of model.run_encoder


@functools.cache
def find_compilation_error() -> str | None:
    """Compile a trivial function, and return the reason if that fails, such as a missing C compiler."""
    try:
        torch.compile(torch.neg, fullgraph=True)(torch.ones(2, device=get_device()))
    except Exception as error:
        return get_first_line(error)
    return None


def should_compile(setting: str, step_count: int) -> bool:
    """Resolve --compile for a domain with `step_count` remaining steps."""
    is_long_gpu_run = get_device().type == "cuda" and step_count >= MIN_COMPILED_STEP_COUNT
    if setting == "off" or (setting == "auto" and not is_long_gpu_run):
        return False
    reason = find_compilation_error()
    if reason and setting == "on":
        raise UserError(f"--compile on: compilation is unavailable ({reason}): use --compile off")
    if reason:
        print0(f"training eagerly, since compilation is unavailable: {reason}")
    return reason is None


@functools.cache
def compile_function(encoder: Encoder) -> Encoder:
    options: dict[str, Any] = {"triton.cudagraphs": get_device().type == "cuda"}
    compiled_encoder = torch.compile(encoder, fullgraph=True, options=options)
    torch._dynamo.config.optimize_ddp = False  # it would split the graph at each gradient bucket
    torch._inductor.config.triton.cudagraph_dynamic_shape_warn_limit = None
    return compiled_encoder


def count_padding(size: int) -> int:
    """Return the distance to the next higher multiple of SIZE_MULTIPLE, which is at least 1."""
    return SIZE_MULTIPLE - size % SIZE_MULTIPLE


def must_run_eagerly(vilt: nn.Module) -> bool:
    """Return whether a module has a hook, which must see no padding row, or a weight with an offset applied.

    Such a weight is a new tensor in every step, and torch records another CUDA graph for each new weight address.
    """
    has_offsets = not all(isinstance(weight, nn.Parameter) for weight in vilt.parameters())
    return has_offsets or bool(find_hook_ids(vilt.modules()))


def run_compiled(encoder: Encoder, model: Any, embeddings: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """Call the compiled `encoder` on padded inputs."""
    if must_run_eagerly(model.vilt) or not torch.is_grad_enabled():
        return encoder(model, embeddings, packing)
    T = packing.mask.shape[1]
    embeddings = F.pad(embeddings, (0, 0, 0, count_padding(T)))
    mask = F.pad(packing.mask, (0, count_padding(T)))
    packing = build_packing(mask, packing.token_counts, count_padding(sum(packing.token_counts)))
    packing = packing._replace(token_indices=packing.token_indices.clone())  # a view's base would be guarded too
    torch._dynamo.mark_dynamic(embeddings, 1)
    torch._dynamo.mark_dynamic(packing.mask, 1)
    torch._dynamo.mark_dynamic(packing.token_indices, 0)
    features, attention = compile_function(encoder)(model, embeddings, packing)
    return features.clone(), attention[:, :T].clone()  # the next replay overwrites a CUDA graph's outputs


@contextmanager
def compile_encoders(step: nn.Module, setting: str, step_count: int) -> Iterator[None]:
    """Inside the block, if --compile says so, each model in `step` has a compiled `encoder_function`."""
    with ExitStack() as stack:
        if should_compile(setting, step_count):
            models: list[Any] = [module for module in step.modules() if hasattr(module, "encoder_function")]
            for model in models:
                stack.callback(setattr, model, "encoder_function", model.encoder_function)  # restores the eager one
                model.encoder_function = functools.partial(run_compiled, model.encoder_function)
            stack.enter_context(step.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin()))
        yield
