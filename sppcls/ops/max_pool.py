"""Max pooling for the backbones, with a Triton kernel."""

import torch.nn.functional as F
from torch import Tensor, nn

from sppcls.ops.kernels import Kernel, make_example_input

max_pool = Kernel(
    "max_pool.max_pool",
    reference=lambda x, size, stride, padding, ceil_mode: F.max_pool2d(x, size, stride, padding, ceil_mode=ceil_mode),
    make_example=lambda x, *window: (make_example_input(x[:2, :, :24, :23]), *window),
)


class MaxPool(nn.MaxPool2d):
    """`nn.MaxPool2d` with a square kernel. With Triton it saves one byte per output element for the backward pass."""

    def __init__(self, kernel_size: int, stride: int, padding: int = 0, ceil_mode: bool = False) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode)
        self.window = (kernel_size, stride, padding)

    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x, *self.window, self.ceil_mode)


def use_fast_max_pooling(model: nn.Module) -> None:
    """Replace each square, undilated `nn.MaxPool2d` in `model` with `MaxPool`, if its kernel indices fit in int8."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.MaxPool2d and layer.dilation == 1 and not layer.return_indices:
            match layer.kernel_size, layer.stride, layer.padding:
                case int(kernel_size), int(stride), int(padding) if kernel_size * kernel_size < 128:
                    model.set_submodule(name, MaxPool(kernel_size, stride, padding, layer.ceil_mode))
