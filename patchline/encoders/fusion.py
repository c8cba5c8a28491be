"""Moving the per-head QK-norms of a loaded transformers model onto the fused kernel.

Nothing is assumed from a class's name: a norm is fused only after its own code has reproduced one of the kernel's
kinds of arithmetic on test input.
"""

import copy
import functools
import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from patchline.errors import PatchlineError
from patchline.ops._qk_norm import DTYPES, MAX_HEAD_DIM
from patchline.ops._qk_norm_autograd import kernel_ready, normalise, output_for
from patchline.ops._qk_norm_kernels import Arithmetic, reference

_NORM_NAMES = {"q_norm", "k_norm", "qk_norm", "query_layernorm", "key_layernorm", "q_layernorm", "k_layernorm"}
# Each pair is the input's dtype and the weight's. The last is that of float32 weights under autocast.
_PROBED_DTYPES = ((torch.bfloat16, torch.bfloat16), (torch.float32, torch.float32), (torch.bfloat16, torch.float32))


@dataclass(frozen=True)
class Fusion:
    """What `fuse_qk_norm` did.

    Attributes:
        fused: The names of the modules that now run the fused kernel.
        left: The names of the norms that were left alone, each with the reason.

    Example:
        >>> fusion = patchline.fuse_qk_norm(model)
        >>> print(len(fusion.fused), fusion.left)
    """

    fused: list[str]
    left: dict[str, str]
    _modules: list[nn.Module] = field(repr=False)

    def undo(self) -> None:
        """Give the fused norms their own code back.

        Example:
            >>> patchline.fuse_qk_norm(model).undo()
        """
        for module in filter(_is_fused, self._modules):
            del module.forward


def fuse_qk_norm(model: nn.Module) -> Fusion:
    """Move a model's per-head QK-norms onto the fused kernel, in place.

    Its modules, parameters, hooks and state dict keys stay as they are.

    Args:
        model: A loaded transformers model.

    Returns:
        The names of the norms that were `fused`, those `left` alone with the reasons, and `undo()`.

    Raises:
        PatchlineError: If `model` is not a PyTorch module.

    Example:
        >>> fusion = patchline.fuse_qk_norm(transformers.AutoModel.from_pretrained("Qwen/Qwen3-0.6B"))
        >>> fusion.undo()
    """
    if not isinstance(model, nn.Module):
        raise PatchlineError(f"fuse_qk_norm takes a loaded model, not a {type(model).__name__}")
    fusion = Fusion([], {}, [])
    for parent_name, parent in model.named_modules():
        for name, norm in parent.named_children():
            if name not in _NORM_NAMES or isinstance(norm, nn.Identity):
                continue
            full_name = f"{parent_name}.{name}".lstrip(".")
            outcome = None if _is_fused(norm) else _examine(parent, norm)
            if isinstance(outcome, str):
                fusion.left[full_name] = outcome
                continue
            if outcome is not None:
                norm.forward = functools.partial(_fused_forward, norm, outcome)
            fusion.fused.append(full_name)
            fusion._modules.append(norm)
    return fusion


def _is_fused(norm: nn.Module) -> bool:
    return getattr(vars(norm).get("forward"), "func", None) is _fused_forward


def _fused_forward(norm: nn.Module, arithmetic: Arithmetic, x: Tensor) -> Tensor:
    weight = getattr(norm, "weight", None)
    # Anything unusual, such as float64 or a sharded tensor, takes the module's own code.
    usual = type(x) is Tensor and x.dtype in DTYPES and x.ndim <= 4 and 0 < x.shape[-1] <= MAX_HEAD_DIM
    if usual and weight is not None:
        usual = type(weight) in (Tensor, nn.Parameter) and weight.shape == x.shape[-1:] and weight.device == x.device
    return normalise(kernel_ready(x), None, weight, None, arithmetic)[0] if usual else type(norm).forward(norm, x)


def _examine(attention: nn.Module, norm: nn.Module) -> Arithmetic | str:
    """Return the kernel arithmetic that matches a norm, or the reason why the norm cannot be fused."""
    weight = getattr(norm, "weight", None)
    head_dim = getattr(attention, "head_dim", None)
    if isinstance(norm, nn.RMSNorm | nn.LayerNorm):
        return f"it is torch's {type(norm).__name__}, which is one kernel already"
    if "forward" in vars(norm):
        return "another library has replaced its forward"
    if not isinstance(head_dim, int):
        return "its attention module has no head_dim, so it cannot be confirmed as a norm per head"
    if weight is not None and weight.shape != (head_dim,):
        return f"its weight is {list(weight.shape)}, over the whole hidden width and not one head of {head_dim}"
    if head_dim > MAX_HEAD_DIM:
        return f"its head_dim is {head_dim}, and the kernel takes up to {MAX_HEAD_DIM}"
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    only_a_weight = {name for name, _ in itertools.chain(norm.named_parameters(), norm.named_buffers())} <= {"weight"}
    if isinstance(eps, float) and only_a_weight and not any(norm.children()):
        for offset, rounded in ((0.0, False), (0.0, True), (1.0, False)):
            if _reproduces(norm, head_dim, Arithmetic(eps, offset, rounded)):
                return Arithmetic(eps, offset, rounded)
    return f"its arithmetic is not confirmed: {type(norm).__name__} does not reproduce the kernel's on test input"


@torch.no_grad()
def _reproduces(norm: nn.Module, head_dim: int, arithmetic: Arithmetic) -> bool:
    """Check that a copy of the norm, with a random weight, gives the kernel's results on the CPU.

    The check also tells cast orders apart, because another order changes a quarter of the bfloat16 results.
    """
    generator = torch.Generator().manual_seed(0)
    scales = torch.tensor([1e-4, 1e-2, 1.0, 1e3], device="cpu")[:, None, None]
    values = (torch.randn(2, 4, 3, head_dim, generator=generator, device="cpu") + 0.5) * scales
    stand_in = copy.copy(norm)
    nn.Module.__init__(stand_in)  # The copy keeps its settings, but no longer shares the real parameters and buffers.
    for (dtype, weight_dtype), stand_in.training in itertools.product(_PROBED_DTYPES, (False, True)):
        x = values.to(dtype)
        weight = None
        if getattr(norm, "weight", None) is not None:
            weight = torch.randn(head_dim, generator=generator, device="cpu").to(weight_dtype)
        vars(stand_in)["weight"] = weight
        expected = output_for(x, weight, arithmetic.round_before_weight)
        reference([x], [weight], [expected], arithmetic)
        try:
            actual = stand_in.forward(x.clone())
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                return False
        except Exception:
            return False
        # A last-bit difference in float32 flips the rounding of a rare element.
        if torch.isclose(actual, expected, rtol=1e-5, atol=0).float().mean() < 0.995:
            return False
    return True
