"""The module that chooses each token's experts."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self, SupportsIndex

import torch
from torch import nn
from torch.nn import functional

from moe_gemm.checks import NARROW_DTYPES, autocast, check_dtype, check_is_tensor, check_tensor, matches, wide_dtype
from moe_gemm.ops.router import RoutingRule, route

# The routers whose selection bias was updated after their last forward pass. It is kept outside the modules, or a
# captured graph would report that an attribute had changed.
_updated: "weakref.WeakSet[Router]" = weakref.WeakSet()


class Routing(NamedTuple):
    """A router's choice. Every field has the leading dimensions of its input."""

    topk_ids: torch.Tensor  # [..., k], int64, best first
    topk_weights: torch.Tensor  # [..., k], FP32
    logits: torch.Tensor  # [..., E]

    def counts(self) -> torch.Tensor:
        """How many slots chose each expert, as int64 [E]. Unlike `bincount`, it does not wait for the GPU."""
        ids = self.topk_ids.flatten().long()
        return ids.new_zeros(self.logits.shape[-1]).scatter_add(0, ids.clamp(min=0), (ids >= 0).long())

    def load_balancing_loss(self, score: str = "softmax") -> torch.Tensor:
        """The Switch Transformer's: E times the sum over experts of their share of slots times their mean probability.

        It is 1 for an even routing. With `score="sigmoid"`, a token's probabilities are its sigmoids over their sum.
        """
        if score not in ("softmax", "sigmoid"):
            raise ValueError(f"score is {score!r}; it must be 'softmax' or 'sigmoid'")
        logits, counts = self._logits(), self.counts()
        probabilities = (logits if score == "softmax" else functional.logsigmoid(logits)).softmax(-1)
        shares = counts.to(logits.dtype) / counts.sum().clamp(min=1)
        return len(counts) * self._mean((probabilities * shares).sum(-1))

    def z_loss(self) -> torch.Tensor:
        """ST-MoE's: the mean square of a token's log-sum-exp, which keeps the logits small."""
        return self._mean(self._logits().logsumexp(-1).square())

    def _logits(self) -> torch.Tensor:
        """In at least FP32, and zero for masked tokens, whose own may be NaN."""
        return self.logits.to(wide_dtype(self.logits.dtype)).where(self.topk_ids[..., :1] >= 0, 0)

    def _mean(self, by_token: torch.Tensor) -> torch.Tensor:
        """Over the tokens that are not masked. It is zero if there are none."""
        is_live = self.topk_ids[..., 0] >= 0
        return by_token.where(is_live, 0).sum() / is_live.sum().clamp(min=1)


def with_finite_padding(x: torch.Tensor, token_mask: torch.Tensor) -> torch.Tensor:
    """x, with zero for each NaN or infinity in a masked token, and for each value that autocast would make infinite.

    A weight's gradient sums every token times its gradient. A masked token's gradient is zero, but 0 * NaN is NaN.
    """
    return x.where(token_mask[..., None] | autocast("x", x.detach()).isfinite(), 0)


def _describe_rounded(selection_bias: torch.Tensor) -> str:
    """Some tools cast each buffer themselves, which the module cannot prevent."""
    return (
        f"selection_bias is {selection_bias.dtype}, which can change the choice of experts, and loses updates; "
        "keep it FP32, as to() does and as accelerate's dtype and FSDP's buffer_dtype do not"
    )


class Router(nn.Module):
    """A linear layer, then one kernel that scores the experts and chooses `top_k` of them.

    Args:
        score: "softmax" or "sigmoid".
        renormalize: make each token's weights sum to 1.
        score_after_topk: choose by logit, then score the chosen logits alone.
        scale: multiplies the weights, last of all.
        bias: add a learned bias to the logits.
        selection_bias: keep an FP32 buffer [E] that is added when choosing but is no part of the weights.
        num_groups, top_groups: split the experts into equal groups, and choose only within the best `top_groups`.
        group_score: a group ranks by its best expert ("max") or by the sum of its two best ("top2_sum").
        fp32_logits: compute the logits in FP32, whatever the dtypes of the input and the weight.
    """

    bias: nn.Parameter | None
    selection_bias: torch.Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = True,
        score_after_topk: bool = False,
        scale: float = 1.0,
        bias: bool = False,
        selection_bias: bool = False,
        num_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "max",
        fp32_logits: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(hidden_size, SupportsIndex):
            raise TypeError(f"hidden_size is {hidden_size!r}; it must be an int")
        if hidden_size < 1:
            raise ValueError(f"hidden_size is {hidden_size}; it must be positive")
        if top_groups is None and num_groups != 1:
            raise ValueError(f"num_groups is {num_groups} but top_groups is None; say how many groups a token may use")
        self.rule = RoutingRule(
            num_experts,
            top_k,
            score=score,
            score_after_topk=score_after_topk,
            renormalize=renormalize,
            scale=scale,
            num_groups=num_groups,
            top_groups=1 if top_groups is None else top_groups,
            group_score=group_score,
        )
        self.hidden_size = hidden_size
        self.fp32_logits = fp32_logits
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(num_experts)) if bias else None)
        self.register_buffer(
            "selection_bias", self.weight.new_empty(num_experts, dtype=torch.float32) if selection_bias else None
        )
        self.reset_parameters()

    @property
    def num_experts(self) -> int:
        return self.rule.num_experts

    @property
    def top_k(self) -> int:
        return self.rule.top_k

    def reset_parameters(self) -> None:
        """Draws the weight as `nn.Linear` does. The biases start at zero, so that no expert is favoured."""
        nn.init.uniform_(self.weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for bias in (self.bias, self.selection_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    @torch.no_grad()
    def update_selection_bias(self, counts: torch.Tensor, rate: float = 1e-3) -> None:
        """DeepSeek-V3's balancing: raises the bias of experts with fewer slots than the mean, and lowers the others'.

        Args:
            counts: [E], the sum of `Routing.counts()` over a step's batches. With several ranks, sum it over them too.
            rate: the size of the change.
        """
        if self.selection_bias is None:
            raise ValueError("this router has no selection_bias; build it with selection_bias=True")
        if self.selection_bias.dtype in NARROW_DTYPES:
            raise TypeError(_describe_rounded(self.selection_bias))
        dtypes = (torch.int64, torch.int32, torch.float32, torch.float64)
        check_tensor("counts", counts, "[E]", (self.num_experts,), self.selection_bias, dtypes)
        if not 0 <= rate < float("inf"):
            raise ValueError(f"rate is {rate}; it must be finite and not negative")
        counts = counts if counts.is_floating_point() else counts.long()
        self.selection_bias.add_((counts.sum() - self.num_experts * counts).sign(), alpha=rate)
        if not torch.compiler.is_compiling():
            _updated.add(self)

    def forward(self, x: torch.Tensor, *, token_mask: torch.Tensor | None = None) -> Routing:
        """Routes x [..., H]. Tokens that are False in `token_mask` [...] get id -1 and weight 0."""
        logits, selection_bias, token_mask = self._inputs_of_top_k(x, token_mask)
        ids, weights = route(
            logits.reshape(-1, self.num_experts), self.rule, selection_bias=selection_bias, token_mask=token_mask
        )
        if x.ndim != 2:
            shape = (*x.shape[:-1], self.top_k)
            ids, weights = ids.view(shape), weights.view(shape)
        return Routing(ids, weights, logits)

    def _inputs_of_top_k(
        self, x: torch.Tensor, token_mask: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Checks the arguments of `forward`. Returns the logits [..., E], the selection bias and the flattened mask."""
        check_is_tensor("x", x)
        if x.ndim == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {self.hidden_size}]")
        if x.device != self.weight.device:
            raise ValueError(f"x is on {x.device} but the router is on {self.weight.device}; move one to the other")
        leading = x.shape[:-1]
        if token_mask is not None:
            check_is_tensor("token_mask", token_mask)
            if not matches(token_mask.shape, leading):
                raise ValueError(f"token_mask has shape {list(token_mask.shape)}; x needs {list(leading)}")
            check_dtype("token_mask", token_mask, (torch.bool,))
            if token_mask.device != x.device:
                raise ValueError(f"token_mask is on {token_mask.device} but x is on {x.device}; move it there")
            if torch.is_grad_enabled():
                x = with_finite_padding(x, token_mask)
            token_mask = token_mask.reshape(-1)
        if (selection_bias := self.selection_bias) is not None and not torch.compiler.is_compiling():
            if selection_bias.dtype in NARROW_DTYPES:  # Its values may be exact in 16 bits, so this is no error.
                warnings.warn(_describe_rounded(selection_bias), stacklevel=1)
            self._check_repeats_its_choice()
        return self._logits(x), selection_bias, token_mask

    def _check_repeats_its_choice(self) -> None:
        """Activation checkpointing routes again during the backward pass, and would not notice other experts."""
        if self not in _updated:
            return
        if torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                "selection_bias was updated after the forward pass that activation checkpointing is repeating, so the "
                "gradients would be those of other experts; call update_selection_bias after backward"
            )
        _updated.discard(self)

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        autocasting = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        if not self.fp32_logits:
            if x.dtype != self.weight.dtype and not autocasting:
                raise TypeError(
                    f"x is {x.dtype} but the router's weight is {self.weight.dtype}; "
                    "cast one of them, use autocast, or build the router with fp32_logits=True"
                )
            return functional.linear(x, self.weight, self.bias)
        operands = (x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        if not autocasting:
            return functional.linear(*operands)
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(*operands)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # Load balancing moves selection_bias in steps that 16 bits cannot hold, so it follows moves but not casts.
        before = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and self.selection_bias is not None and self.selection_bias.dtype != before.dtype:
            self.selection_bias = before.to(self.selection_bias.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # With assign=True the buffer would take a 16-bit checkpoint's dtype.
        saved = state_dict.get(key := f"{prefix}selection_bias")
        if isinstance(saved, torch.Tensor) and self.selection_bias is not None:
            state_dict[key] = saved.to(self.selection_bias.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        shown: dict[str, object] = {"num_experts": self.num_experts, "hidden_size": self.hidden_size}
        for field in dataclasses.fields(self.rule):
            if getattr(self.rule, field.name) != field.default:
                shown[field.name] = getattr(self.rule, field.name)
        shown |= {name: True for name in ("bias", "selection_bias") if getattr(self, name) is not None}
        if self.fp32_logits:
            shown["fp32_logits"] = True
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())
