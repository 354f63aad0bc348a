# mypy: allow-untyped-defs
"""A linear layer with int8 weights on a batch's few tokens, in Triton. There is no backward pass.

torchao writes a widened copy of the matrix and reads it again, which moves five times the bytes. Here each block of
weights is widened on its way to the tensor cores.
"""

from torch import Tensor

from .kernel_decode import Matrix
from .kernel_launch import MIN_DOT_SIZE, ceil_div, launch, tl, triton

MAX_TOKENS = 256  # with more, torchao's copy is a small part of the work, and the product is left to cuBLAS
MAX_BLOCK_TOKENS = 64
TILE = {"BLOCK_ROWS": 32, "BLOCK_COLUMNS": 256, "num_warps": 4, "num_stages": 3}


@triton.jit(do_not_specialize=["token_count"])
def _int8_product_kernel(
    inputs, matrix, scales, bias, outputs, token_count, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_ROWS outputs of BLOCK_TOKENS tokens. Its tensors have the tokens on their last axis."""
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :]
    rows = tl.program_id(1).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    is_token = tokens < token_count
    is_row = rows < HEIGHT

    products = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for start in range(0, WIDTH, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        weights = tl.load(matrix + rows * WIDTH + columns[None, :], is_row & (columns[None, :] < WIDTH), 0)
        values = tl.load(inputs + tokens * WIDTH + columns[:, None], is_token & (columns[:, None] < WIDTH), 0)
        products = tl.dot(weights.to(values.dtype), values, products)
    products *= tl.load(scales + rows, is_row).to(tl.float32)
    if bias is not None:
        products += tl.load(bias + rows, is_row).to(tl.float32)
    tl.store(outputs + tokens * HEIGHT + rows, products, is_row & is_token)


def int8_linear(inputs: Tensor, matrix: Matrix) -> Tensor:
    """The output of the linear layer that `matrix` stands for."""
    height, width = matrix.weight.shape
    token_count = inputs.numel() // width
    block_tokens = MIN_DOT_SIZE if token_count <= MIN_DOT_SIZE else MAX_BLOCK_TOKENS
    outputs = inputs.new_empty(*inputs.shape[:-1], height)
    launch(
        _int8_product_kernel, (ceil_div(token_count, block_tokens), ceil_div(height, TILE["BLOCK_ROWS"])),
        inputs.contiguous(), *matrix, outputs, token_count,
        HEIGHT=height, WIDTH=width, BLOCK_TOKENS=block_tokens, **TILE,
    )  # fmt: skip
    return outputs
