"""What images change in a batch: input embeddings, M-RoPE positions and bidirectional attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.image_inputs import PlacedImage


@dataclass(frozen=True, slots=True)
class ImageRows:
    """The rows of a batch that are image tokens."""

    rows: NDArray[np.int32]  # ascending
    features: NDArray[np.float32]  # [image rows, depth, hidden]; see PlacedImage
    # A multimodal rope's other two axes: [2, all rows]. On text they equal the batch's `rope_positions`.
    rope_axes: NDArray[np.int32]
    pair_axes: NDArray[np.int32]  # see RopeGrid; empty for an ordinary rope
    # How many later positions each row sees, in layers without a window and with one: [2, all rows].
    ahead: NDArray[np.int32]

    def ahead_in(self, window: int | None) -> NDArray[np.int32]:
        return self.ahead[1 if window else 0, :]


def lay_out(
    images: Sequence[Sequence[PlacedImage]],
    row_starts: Sequence[int],
    positions: Sequence[int],
    rope_positions: NDArray[np.int32],
) -> ImageRows | None:
    """Find the rows of each span's images, and correct `rope_positions` in place. None if all are text."""
    axes, ahead = np.tile(rope_positions, (3, 1)), np.zeros((2, len(rope_positions)), np.int32)
    rows, features = [], []
    pair_axes: tuple[int, ...] = ()
    for placed, first, last in zip(images, row_starts, row_starts[1:], strict=False):
        start, end = positions[first], positions[last - 1] + 1
        for image in placed:
            low, high = image.positions.searchsorted([start, end])
            own = image.positions[low:high] - start + first
            if len(own):
                rows.append(own)
                features.append(image.features[low:high])
            if grid := image.grid:
                # An image's tokens share one time position, and text resumes after its longer side.
                pair_axes, index = grid.pair_axes, np.arange(low, high)
                axes[:, own] += np.stack([0 * index, *divmod(index, grid.columns)]) - index
                after = first + max(0, int(image.positions[-1]) + 1 - start)
                axes[:, after:last] -= len(image.positions) - max(grid.rows, grid.columns)
            for run in image.bidirectional:
                if start < run.stop and run.start < end:
                    if run.stop > end:
                        raise IndexError("a span ends inside an image whose tokens all see each other")
                    inside = np.arange(max(start, run.start), run.stop)
                    ahead[int(image.causal_without_window) :, inside - start + first] = run.stop - 1 - inside
    rope_positions[:] = axes[0]
    if not rows:
        return None
    all_rows = np.concatenate(rows).astype(np.int32)
    return ImageRows(all_rows, np.concatenate(features), axes[1:], np.array(pair_axes, np.int32), ahead)
