"""The forms in which Muse Spark takes media that is already resized and normalised."""

import math
from typing import Any

import torch
from torch import Tensor


def _items(values: Any, shapes: list[list[int]] | None, axes: int, name: str, sizes_name: str) -> list[Tensor]:
    """Tensors of `axes` axes, from lists and stacks of them, or from a flat buffer with their `shapes`."""
    if isinstance(values, list | tuple):
        items = [item for value in values for item in _items(value, None, axes, name, sizes_name)]
    elif values.ndim == 1 and shapes is not None:
        counts = [math.prod(shape) for shape in shapes]
        if sum(counts) != len(values) or min(min(shape) for shape in shapes) < 0:
            raise ValueError(f"{name} has {len(values):,} values, and {sizes_name} calls for {sum(counts):,}.")
        items = [part.view(shape) for part, shape in zip(values.split(counts), shapes, strict=True)]
    elif values.ndim < axes:
        raise ValueError(f"{name} has the shape {list(values.shape)}. A flat buffer needs {sizes_name}.")
    else:
        items = list(values[None].flatten(0, -axes - 1))
    if shapes is not None and shapes != (found := [list(item.shape) for item in items]):
        raise ValueError(f"{name} has items of shapes {found}, and {sizes_name} calls for {shapes}.")
    return items


def _table(sizes: Any, columns: int, name: str) -> list[list[int]]:
    table = torch.as_tensor(sizes)
    if table.ndim != 2 or table.shape[1] != columns or not len(table):
        raise ValueError(
            f"{name} needs a row of {columns} numbers for each item, and has the shape {list(table.shape)}."
        )
    return table.tolist()


def as_patches(config: Any, values: Any, grid: Any, sizes: Any, video: bool) -> tuple[Tensor, Tensor]:
    """Packed patches and their grid, from pictures [3, H, W] or videos [T, 3, H, W] in any of the accepted forms."""
    kind, name = ("video", "pixel_values_videos") if video else ("image", "pixel_values")
    patch, pair, merge = config.patch_size, config.patch_temporal, config.merge_size
    if isinstance(values, Tensor) and values.ndim == 2:
        if grid is None:
            raise ValueError(f"{name} holds packed patches, which need {kind}_grid_thw.")
        grid = torch.tensor(_table(grid, 3, f"{kind}_grid_thw"))
        if list(values.shape) != (shape := [int(grid.prod(1).sum()), pair * 3 * patch**2]):
            raise ValueError(f"{name} has the shape {list(values.shape)}, and {kind}_grid_thw calls for {shape}.")
        if (grid < 1).any() or (grid[:, 1:] % merge).any():
            raise ValueError(f"{kind}_grid_thw must be positive, with rows and columns in multiples of {merge}.")
        return values, grid

    shapes = None if sizes is None else [[*row[:-2], 3, *row[-2:]] for row in _table(sizes, 2 + video, f"{kind}_sizes")]
    patches, grids = [], []
    for item in _items(values, shapes, 3 + video, name, f"{kind}_sizes"):
        frames = item if video else item[None]
        if not frames.numel() or frames.shape[1] != 3 or any(side % (patch * merge) for side in frames.shape[2:]):
            raise ValueError(
                f"{name} has an item of shape {list(item.shape)}. It needs 3 channels, and sides that are multiples "
                f"of {patch * merge}."
            )
        frames = torch.cat([frames, *[frames[-1:]] * (-len(frames) % pair)])
        grids.append([len(frames) // pair, frames.shape[2] // patch, frames.shape[3] // patch])
        cut = frames.view(grids[-1][0], pair, 3, grids[-1][1], patch, grids[-1][2], patch)
        patches.append(cut.permute(0, 3, 5, 1, 2, 4, 6).reshape(-1, pair * 3 * patch**2))
    if grid is not None and _table(grid, 3, f"{kind}_grid_thw") != grids:
        raise ValueError(f"{name} makes the grids {grids}, and {kind}_grid_thw disagrees.")
    return torch.cat(patches), torch.tensor(grids)


def as_clips(values: Any, mask: Tensor | None, lengths: Any) -> list[Tensor]:
    """Waveforms, from a list, a batch with or without a mask, or a flat buffer with `lengths`."""
    if mask is not None and (not isinstance(values, Tensor) or mask.shape != values.shape):
        raise ValueError(f"input_values_mask has the shape {list(mask.shape)}, and input_values must have the same.")
    shapes = None if lengths is None else [[length] for length in torch.as_tensor(lengths).flatten().tolist()]
    if mask is not None:
        values = [row[real.bool()] for row, real in zip(values, mask, strict=True)]
    clips = _items(values, shapes, 1, "input_values", "audio_lengths")
    if not all(len(clip) and clip.is_floating_point() for clip in clips):
        raise ValueError("input_values must hold waveforms of floats that are not empty. The processor makes those.")
    return clips
