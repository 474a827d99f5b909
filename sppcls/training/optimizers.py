"""The optimizers of the recipes. All are fused and can be captured in a CUDA graph."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sppcls.models.sppnet import SPPNet
from sppcls.runtime.hardware import has_bf16
from sppcls.training.recipe import Recipe

NEWTON_SCHULZ_STEPS = 4
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # from the original Muon


class MuonAdamW(torch.optim.AdamW):
    """Muon for the parameter groups that have a `momentum`, and AdamW for the others.

    timm's Muon is unsuitable: it has no fused AdamW for the 69 million weights of a head, and it
    uses bfloat16 even on processors that only emulate it.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            if "momentum" in group:
                weights_by_shape = defaultdict(list)
                for weight in group["params"]:
                    if weight.grad is not None:
                        weights_by_shape[weight.shape].append(weight)
                for weights in weights_by_shape.values():
                    self._apply_muon_update(weights, group)
        super().step()
        return loss

    @torch.no_grad()
    def _apply_muon_update(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Update `weights` of one shape with batched matrix products; unbatched, a transformer needs hundreds."""
        grads = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None  # so that AdamW skips it
            if not self.state[weight]:  # AdamW expects a step in every state that it loads
                self.state[weight].update(step=torch.zeros(()), velocity=torch.zeros_like(weight))
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_lerp_(velocities, grads, 1 - group["momentum"])
        torch._foreach_lerp_(grads, velocities, group["momentum"])  # Nesterov
        # The column order does not affect the result, and this one matches channels-last memory.
        stacked = torch.stack([grad.movedim(1, -1) for grad in grads])
        updates = stacked.copy_(orthogonalize(stacked.flatten(2)).reshape(stacked.shape)).movedim(-1, 2).unbind()
        torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
        torch._foreach_mul_(updates, group["lr"])
        torch._foreach_sub_(weights, updates)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Apply Newton–Schulz iterations to (N, rows, columns) `matrices`, which moves their singular values toward 1.

    An iteration multiplies a matrix by a polynomial in its Gram matrix. For a wide matrix it is cheaper to iterate
    on the Gram matrix alone and fuse several iterations: all of them in float32, and two at bfloat16's precision.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    (a, b, c), use_bf16 = NEWTON_SCHULZ_COEFFICIENTS, has_bf16(matrices.device)
    fused_steps = 1 if matrices.shape[2] < 2 * matrices.shape[1] else 2 if use_bf16 else NEWTON_SCHULZ_STEPS
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    x = x.to(torch.bfloat16 if use_bf16 else torch.float32)

    def compute_factor(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    with torch.autocast(x.device.type, enabled=False):
        for _ in range(NEWTON_SCHULZ_STEPS // fused_steps):
            gram = x @ x.mT
            product = factor = compute_factor(gram)
            for _ in range(fused_steps - 1):
                gram = factor @ gram @ factor
                factor = compute_factor(gram)
                product = factor @ product
            x = product @ x
    return x


def build_optimizer(network: SPPNet, recipe: Recipe) -> torch.optim.Optimizer:
    """Return the optimizer of `recipe` for the trainable parameters of `network`.

    Backbone parameters (under Muon, only its matrices) get `recipe.lr`, and the others `recipe.head_lr`. Each block
    of the backbone multiplies the learning rate of those before it by `recipe.layer_decay`. Checkpoints store the
    optimizer state by position, so the order of the groups and of their parameters must not change.
    """
    backbone = set(network.backbone.parameters())
    matrices = {
        layer.weight
        for layer in network.modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.weight.shape[1] > 1)
    }
    norm_parameters = {
        x for layer in network.modules() if isinstance(layer, nn.BatchNorm2d) for x in layer.parameters()
    }
    assert recipe.layer_decay != "auto"
    blocks = network.backbone.blocks if recipe.layer_decay < 1 else []
    depths = {parameter: depth for depth, block in enumerate(reversed(blocks)) for parameter in block.parameters()}
    groups: dict[tuple[bool, bool, bool, int], dict[str, Any]] = {}
    for parameter in filter(lambda parameter: parameter.requires_grad, network.parameters()):
        is_main = parameter in backbone and (recipe.optimizer != "muon" or parameter in matrices)
        has_decay = parameter in matrices or recipe.optimizer == "sgd"
        depth = depths.get(parameter, len(blocks)) if parameter in backbone else 0
        norm_lr = recipe.norm_lr if parameter in norm_parameters else None
        options = {
            "peak_lr": (norm_lr or (recipe.lr if is_main else recipe.head_lr)) * recipe.layer_decay**depth,
            "weight_decay": recipe.weight_decay * has_decay,
        }
        if is_main and recipe.optimizer == "muon":
            options["momentum"] = recipe.momentum
        group = groups.setdefault((is_main, has_decay, bool(norm_lr), depth), {"params": [], **options})
        group["params"].append(parameter)
    return build_fused_optimizer(list(groups.values()), recipe.optimizer, recipe.momentum)


def build_fused_optimizer(groups: list[dict[str, Any]], name: str, sgd_momentum: float) -> torch.optim.Optimizer:
    """Return SGD with `sgd_momentum` if `name` is "sgd", and otherwise MuonAdamW.

    Each of `groups` needs a `peak_lr`, which `set_learning_rates` scales.
    """
    optimizer: torch.optim.Optimizer
    if name == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=sgd_momentum, fused=True)
    else:
        optimizer = MuonAdamW(groups, fused=True, capturable=groups[0]["params"][0].is_cuda)
    # Unscale float16 gradients before the step, not inside it: gradient clipping and Muon require that.
    optimizer._step_supports_amp_scaling = False
    return optimizer


def set_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Set the learning rate of each group of `optimizer` to `factor` times its `peak_lr`.

    On CUDA it is stored in a device tensor, which a CUDA graph reads on every replay.
    """
    for group in optimizer.param_groups:
        learning_rate, parameter = group["peak_lr"] * factor, group["params"][0]
        if not parameter.is_cuda:
            group["lr"] = learning_rate
        elif torch.is_tensor(group["lr"]) and group["lr"].is_cuda:
            group["lr"].fill_(learning_rate)
        else:
            group["lr"] = torch.tensor(learning_rate, device=parameter.device)
