# mypy: allow-untyped-defs
"""Step-3.5's routed experts on many tokens, in Triton, forwards and backwards.

A slot is one choice of one token. Slots are sorted by expert into rows, and each expert's rows are padded with zeros to
whole tiles. So no matrix product needs a mask, and nothing waits for the CPU. A slot's routing weight is applied before
the down projection, which spares the backward pass from keeping the widest activation.

Shapes use `width` for the model's hidden size, and `inner` for an expert's.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel_launch import Tiled, as_custom_op, ceil_div, launch, tl, triton, try_backward_first
from .switch import AMPERE, gpu_generation

TILE_ROWS = 128
COPY_COLUMNS = 2048  # the part of a row that one program copies or sums
INTERPRETER_PROGRAMS = 2  # in place of one for each multiprocessor, when the kernels are interpreted on a CPU


class ProductTile(NamedTuple):
    """A tile of a product has TILE_ROWS rows and so many `columns`. It is summed `step` values at a time."""

    columns: int
    step: int

    def launch_options(self) -> dict[str, int]:
        """These as keyword arguments of `launch`."""
        return {"ROWS": TILE_ROWS, "COLUMNS": self.columns, "STEP": self.step, "num_warps": 8, "num_stages": 3}


HOPPER_TILE = ProductTile(columns=256, step=64)
AMPERE_TILE = ProductTile(columns=128, step=32)  # it fits in 99 KiB of shared memory


@triton.jit
def _spread_kernel(
    inputs, rows, row_of_slot, expert_starts, expert_counts, experts,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first programs each zero one expert's padding. Each later one copies one token to the rows of its slots."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    if program < experts:
        padding_start = tl.load(expert_starts + program) + tl.load(expert_counts + program)
        padding_end = tl.load(expert_starts + program + 1)
        for padding_row in range(padding_start, padding_end):
            tl.store(rows + tl.cast(padding_row, tl.int64) * WIDTH + columns, 0, columns < WIDTH)
    else:
        token = program - experts
        values = tl.load(inputs + token * WIDTH + columns, columns < WIDTH)
        for choice in tl.static_range(CHOICES):
            row = tl.load(row_of_slot + token * CHOICES + choice)
            tl.store(rows + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _collect_kernel(
    rows, outputs, row_of_slot, used_rows, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    """A program sums some columns of one token's rows. It skips a slot that lies past the rows in use."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    total = tl.zeros([BLOCK_COLUMNS], tl.float32)
    end = tl.load(used_rows)
    for choice in tl.static_range(CHOICES):
        row = tl.load(row_of_slot + token * CHOICES + choice)
        total += tl.load(rows + row * WIDTH + columns, (columns < WIDTH) & (row < end), 0).to(tl.float32)
    tl.store(outputs + token * WIDTH + columns, total.to(outputs.dtype.element_ty), columns < WIDTH)


@triton.jit
def _split_columns(tile):
    """The left and the right half of a tile."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _glu_backward(grad, gates, ups, gate_grads, up_grads, row, column, routing_weight, limit):
    """Store the gradients of one block of gates and ups. Returns its share of the routing weights' gradient."""
    gate = gates.load([row, column]).to(tl.float32)
    up = ups.load([row, column]).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    clamped_gate = tl.minimum(silu, limit)
    clamped_up = tl.clamp(up, -limit, limit)
    slope = tl.where(silu <= limit, sigmoid * (1 + gate * (1 - sigmoid)), 0)
    gate_grads.store([row, column], (grad * routing_weight * clamped_up * slope).to(gates.dtype))
    up_grads.store([row, column], tl.where(tl.abs(up) <= limit, grad * routing_weight * clamped_gate, 0).to(ups.dtype))
    return tl.sum(grad * clamped_gate * clamped_up, 1)


@triton.jit
def _expert_product_kernel(
    inputs, matrices, expert_of_tile, used_rows, outputs, gates, ups, up_grads, row_weights, row_weight_grads, limit,
    JOB: tl.constexpr, DEPTH: tl.constexpr, TILES_ACROSS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each row of DEPTH values times its expert's matrix. A program takes tile after tile, until none is left.

    What goes into `outputs` depends on the JOB:

    - "up": the GLU times the routing weight. A tile is half gates and half ups, which are stored too.
    - "down" and "up backward": the product itself.
    - "down backward": the gradient of the gates. Those of the ups and of the routing weights are stored too.
    """
    tile_count = tl.load(used_rows) // ROWS * TILES_ACROSS
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        row = tile // TILES_ACROSS * ROWS
        expert = tl.load(expert_of_tile + tile // TILES_ACROSS)
        column = tile % TILES_ACROSS * (COLUMNS // 2 if JOB == "up" else COLUMNS)
        product = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, DEPTH, STEP):
            if JOB == "up":  # here each expert counts as two matrices, and a block spans both
                matrix = matrices.load([2 * expert, column, start]).reshape(COLUMNS, STEP).T
            elif JOB == "down":
                matrix = matrices.load([expert, column, start]).reshape(COLUMNS, STEP).T
            else:
                matrix = matrices.load([expert, start, column]).reshape(STEP, COLUMNS)
            product = tl.dot(inputs.load([row, start]), matrix, product)

        if JOB == "up":
            gate, up = _split_columns(product)
            gates.store([row, column], gate.to(outputs.dtype))
            ups.store([row, column], up.to(outputs.dtype))
            activation = tl.minimum(gate * tl.sigmoid(gate), limit) * tl.clamp(up, -limit, limit)
            routing_weight = tl.load(row_weights + row + tl.arange(0, ROWS))[:, None]
            outputs.store([row, column], (activation * routing_weight).to(outputs.dtype))
        elif JOB == "down backward":
            routing_weight = tl.load(row_weights + row + tl.arange(0, ROWS))[:, None]
            weight_grad = tl.zeros([ROWS], tl.float32)
            left, right = _split_columns(product)
            # A quarter at a time, because a whole tile's operands would not fit in registers.
            quarters = _split_columns(left) + _split_columns(right)
            for quarter in tl.static_range(4):
                quarter_column = column + quarter * COLUMNS // 4
                weight_grad += _glu_backward(
                    quarters[quarter], gates, ups, outputs, up_grads, row, quarter_column, routing_weight, limit
                )
            tl.store(row_weight_grads + (row + tl.arange(0, ROWS)) * TILES_ACROSS + tile % TILES_ACROSS, weight_grad)
        else:
            outputs.store([row, column], product.to(outputs.dtype))


@triton.jit
def _matrix_grad_kernel(
    grads, inputs, matrix_grads, expert_starts, expert_counts,
    INPUT_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program computes ROWS whole rows of one expert's gradient. One tile has too few steps to hide its loads."""
    matrix_row = tl.program_id(0) * ROWS
    expert = tl.program_id(1)
    start = tl.load(expert_starts + expert)
    count = tl.load(expert_counts + expert)
    start = tl.where(count > 0, start, -STEP)  # an idle expert takes one step, on the zeros outside the tensors
    steps = tl.maximum(tl.cdiv(count, STEP), 1)
    for column in tl.range(0, INPUT_WIDTH, COLUMNS, flatten=True):
        product = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(steps):
            row = start + step * STEP
            product = tl.dot(grads.load([row, matrix_row]).T, inputs.load([row, column]), product)
        matrix_grads.store([expert, matrix_row, column], product.to(matrix_grads.dtype).reshape(1, ROWS, COLUMNS))


class RowLayout(NamedTuple):
    """Which slot lies in which row."""

    row_of_slot: Tensor  # [tokens, choices]
    row_weights: Tensor  # [rows]: the routing weight of each row's slot, and 0 for padding
    expert_of_tile: Tensor  # [rows / TILE_ROWS]
    expert_starts: Tensor  # [experts + 1]: each expert's first row, and then the number of rows in use
    expert_counts: Tensor  # [experts]: each expert's rows without the padding


def _sort_slots(chosen: Tensor, routing_weights: Tensor, experts: int) -> RowLayout:
    """A slot whose expert has the number `experts`, as one on another rank has, lands past the rows in use."""
    device = chosen.device
    slots = chosen.numel()
    most_padding = min(slots, experts) * (TILE_ROWS - 1)  # the true amount is known only on the GPU
    rows = ceil_div(slots + most_padding, TILE_ROWS) * TILE_ROWS

    slot_experts, slot_order = chosen.flatten().short().sort(stable=True)
    expert_numbers = torch.arange(experts + 1, dtype=torch.short, device=device)
    unpadded_starts = torch.searchsorted(slot_experts, expert_numbers, out_int32=True)
    expert_counts = unpadded_starts.diff()
    padded_counts = expert_counts + -expert_counts % TILE_ROWS
    expert_starts = F.pad(padded_counts.cumsum(0, dtype=torch.int32), (1, 0))

    padding_before_expert = expert_starts - unpadded_starts
    sorted_rows = torch.arange(slots, device=device) + padding_before_expert[slot_experts.int()]
    row_of_slot = torch.empty_like(slot_order).scatter_(0, slot_order, sorted_rows)
    tile_starts = torch.arange(0, rows, TILE_ROWS, dtype=torch.int32, device=device)
    return RowLayout(
        row_of_slot=row_of_slot.view_as(chosen),
        row_weights=routing_weights.new_zeros(rows).scatter_(0, row_of_slot, routing_weights.flatten()),
        expert_of_tile=torch.searchsorted(expert_starts[1:], tile_starts, right=True, out_int32=True),
        expert_starts=expert_starts,
        expert_counts=expert_counts,
    )


class _SortedRows:
    """The kernels above, as operations on the rows of one layout."""

    def __init__(self, layout: RowLayout, limit: float, generation: int) -> None:
        self.layout = layout
        self.limit = limit or math.inf
        self.tile = AMPERE_TILE if generation == AMPERE else HOPPER_TILE
        self.used_rows = layout.expert_starts[-1:]
        self.rows = len(layout.row_weights)
        self.experts = len(layout.expert_counts)
        self.tokens, self.choices = layout.row_of_slot.shape

    def spread(self, inputs: Tensor) -> Tensor:
        """From [tokens, width] to [rows, width]."""
        layout = self.layout
        width = inputs.shape[1]
        rows = inputs.new_empty(self.rows, width)
        launch(
            _spread_kernel, (self.experts + self.tokens, ceil_div(width, COPY_COLUMNS)),
            inputs.contiguous(), rows, layout.row_of_slot, layout.expert_starts, layout.expert_counts, self.experts,
            CHOICES=self.choices, WIDTH=width, BLOCK_COLUMNS=COPY_COLUMNS,
        )  # fmt: skip
        return rows

    def collect(self, rows: Tensor) -> Tensor:
        """From [rows, width] to [tokens, width], summed in fp32."""
        width = rows.shape[1]
        outputs = rows.new_empty(self.tokens, width)
        launch(
            _collect_kernel, (self.tokens, ceil_div(width, COPY_COLUMNS)),
            rows, outputs, self.layout.row_of_slot, self.used_rows,
            CHOICES=self.choices, WIDTH=width, BLOCK_COLUMNS=COPY_COLUMNS,
        )  # fmt: skip
        return outputs

    def up(self, inputs: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """The gates beside the ups, [rows, 2 * inner], and the weighted activations, [rows, inner]."""
        inner = gate_up.shape[1] // 2
        half_tile = self.tile.columns // 2
        projected = inputs.new_empty(self.rows, 2 * inner)
        activations = inputs.new_empty(self.rows, inner)
        gates, ups = projected.chunk(2, dim=1)
        block = [TILE_ROWS, half_tile]
        self._multiply(
            "up",
            inputs,
            matrices=Tiled(gate_up.view(-1, inner, inputs.shape[1]), [2, half_tile, self.tile.step]),
            tiles_across=ceil_div(inner, half_tile),
            outputs=Tiled(activations, block),
            gates=Tiled(gates, block),
            ups=Tiled(ups, block),
        )
        return projected, activations

    def down(self, activations: Tensor, down: Tensor) -> Tensor:
        """The experts' outputs, [rows, width]."""
        matrices = Tiled(down, [1, self.tile.columns, self.tile.step])
        return self._plain_product("down", activations, matrices, width=down.shape[1])

    def down_backward(self, grad: Tensor, down: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `projected`, which `up` returned, and of the routing weights, [tokens, choices]."""
        tiles_across = ceil_div(down.shape[2], self.tile.columns)
        projected_grad = torch.empty_like(projected)
        weight_grads_by_tile = self.layout.row_weights.new_zeros(self.rows, tiles_across)
        gates, ups = projected.chunk(2, dim=1)
        gate_grads, up_grads = projected_grad.chunk(2, dim=1)
        block = [TILE_ROWS, self.tile.columns // 4]
        self._multiply(
            "down backward",
            grad,
            matrices=Tiled(down, [1, self.tile.step, self.tile.columns]),
            tiles_across=tiles_across,
            outputs=Tiled(gate_grads, block),
            gates=Tiled(gates, block),
            ups=Tiled(ups, block),
            up_grads=Tiled(up_grads, block),
            row_weight_grads=weight_grads_by_tile,
        )
        return projected_grad, weight_grads_by_tile.sum(1)[self.layout.row_of_slot]

    def up_backward(self, projected_grad: Tensor, gate_up: Tensor) -> Tensor:
        """The gradient of the inputs of `up`, [rows, width]."""
        matrices = Tiled(gate_up, [1, self.tile.step, self.tile.columns])
        return self._plain_product("up backward", projected_grad, matrices, width=gate_up.shape[2])

    def matrix_grad(self, grad: Tensor, inputs: Tensor) -> Tensor:
        """For each expert, its rows of `grad`, transposed, times its rows of `inputs`."""
        columns, step = self.tile
        matrix_grads = inputs.new_empty(self.experts, grad.shape[1], inputs.shape[1])
        launch(
            _matrix_grad_kernel, (ceil_div(grad.shape[1], TILE_ROWS), self.experts),
            Tiled(grad, [step, TILE_ROWS]), Tiled(inputs, [step, columns]),
            Tiled(matrix_grads, [1, TILE_ROWS, columns]), self.layout.expert_starts, self.layout.expert_counts,
            INPUT_WIDTH=inputs.shape[1], **self.tile.launch_options(),
        )  # fmt: skip
        return matrix_grads

    def _plain_product(self, job: str, inputs: Tensor, matrices: Tiled, width: int) -> Tensor:
        outputs = inputs.new_empty(self.rows, width)
        tiles_across = ceil_div(width, self.tile.columns)
        self._multiply(job, inputs, matrices, tiles_across, Tiled(outputs, [TILE_ROWS, self.tile.columns]))
        return outputs

    def _multiply(
        self,
        job: str,
        inputs: Tensor,
        matrices: Tiled,
        tiles_across: int,
        outputs: Tiled,
        gates: Tiled | None = None,
        ups: Tiled | None = None,
        up_grads: Tiled | None = None,
        row_weight_grads: Tensor | None = None,
    ) -> None:
        programs = INTERPRETER_PROGRAMS
        if inputs.is_cuda:
            programs = torch.cuda.get_device_properties(inputs.device).multi_processor_count
        launch(
            _expert_product_kernel, (programs,),
            Tiled(inputs, [TILE_ROWS, self.tile.step]), matrices, self.layout.expert_of_tile, self.used_rows,
            outputs, gates, ups, up_grads, self.layout.row_weights, row_weight_grads, self.limit,
            JOB=job, DEPTH=inputs.shape[1], TILES_ACROSS=tiles_across, **self.tile.launch_options(),
        )  # fmt: skip


@as_custom_op
def _experts_forward(
    inputs: Tensor, chosen: Tensor, routing_weights: Tensor, gate_up: Tensor, down: Tensor, limit: float
) -> list[Tensor]:
    """The output, and then what the backward pass may need. An operator can return only a flat list."""
    layout = _sort_slots(chosen, routing_weights, experts=down.shape[0])
    rows = _SortedRows(layout, limit, gpu_generation(inputs))
    input_rows = rows.spread(inputs)
    projected, activations = rows.up(input_rows, gate_up)
    output = rows.collect(rows.down(activations, down))
    return [output, projected, input_rows, activations, *layout]


@as_custom_op
def _experts_backward(
    grad: Tensor, gate_up: Tensor, down: Tensor, layout: list[Tensor], kept: list[Tensor], limit: float
) -> list[Tensor]:
    """The gradients of the inputs and the routing weights, and if the experts learn, of their two matrices.

    `kept` holds `projected`, and if the experts learn, `input_rows` and `activations`. Each is taken off the list as it
    is used, so that it is freed, and the smaller matrix gradient is made last. Both lower the peak of memory.
    """
    experts_learn = len(kept) > 1
    rows = _SortedRows(RowLayout(*layout), limit, gpu_generation(grad))
    grad_rows = rows.spread(grad)
    projected_grad, routing_weights_grad = rows.down_backward(grad_rows, down, projected=kept.pop(0))
    inputs_grad = rows.collect(rows.up_backward(projected_grad, gate_up))
    if not experts_learn:
        return [inputs_grad, routing_weights_grad]
    gate_up_grad = rows.matrix_grad(projected_grad, inputs=kept.pop(0))
    del projected_grad
    down_grad = rows.matrix_grad(grad_rows, inputs=kept.pop(0))
    return [inputs_grad, routing_weights_grad, gate_up_grad, down_grad]


LAYOUT_TENSORS = len(RowLayout._fields)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, routing_weights: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, limit: float
    ) -> Tensor:
        results = _experts_forward(inputs, chosen, routing_weights, gate_up, down, limit)
        output, projected, input_rows, activations, *layout = results
        kept = [projected]
        if gate_up.requires_grad or down.requires_grad:
            kept += [input_rows, activations]
        ctx.save_for_backward(gate_up, down, *layout, *kept)
        ctx.limit = limit
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, down, *saved = ctx.saved_tensors
        layout = saved[:LAYOUT_TENSORS]
        kept = saved[LAYOUT_TENSORS:]
        # From here on only `kept` refers to the large tensors, so that `_experts_backward` can free them.
        del saved
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()
        inputs_grad, routing_weights_grad, *matrix_grads = _experts_backward(
            grad, gate_up, down, layout, kept, ctx.limit
        )
        gate_up_grad, down_grad = matrix_grads or (None, None)
        return inputs_grad, routing_weights_grad, gate_up_grad, down_grad, None, None


@try_backward_first
def sorted_experts(
    inputs: Tensor, chosen: Tensor, routing_weights: Tensor, gate_up: Tensor, down: Tensor, limit: float
) -> Tensor:
    """For each token of [tokens, width], the weighted sum of its chosen experts' outputs.

    Args:
        chosen: [tokens, choices], as is `routing_weights`.
        gate_up: [experts, 2 * inner, width].
        down: [experts, width, inner].
        limit: Clamps the activated gate from above, and the up projection from both sides. 0 means no clamp.
    """
    return _Experts.apply(
        inputs, routing_weights.float(), gate_up.contiguous(), down.contiguous(), chosen.contiguous(), limit
    )
