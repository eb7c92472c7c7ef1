"""Which moments and blocks of a history to keep, when all of it would make the page too large."""

from collections.abc import Sequence

import numpy as np

from gputwin._reports.page.packing import Integers
from gputwin._units import ceil_div


def moments(allocated: Integers, landmarks: Sequence[int], most: int) -> Integers:
    """About `most` events: the highest and lowest of each stretch, and all around the landmarks."""
    count = len(allocated)
    stretch = ceil_div(count, max(most * 3 // 8, 1))
    stretches = np.pad(allocated, (0, -count % stretch), "edge").reshape(-1, stretch)
    starts = np.arange(0, count, stretch)
    reach = most // 8 // len(landmarks)
    near = np.add.outer(landmarks, np.arange(-reach, reach + 1)).ravel()
    kept = [0, count - 1], starts + stretches.argmax(1), starts + stretches.argmin(1), near
    return np.unique(np.concatenate(kept).clip(0, count - 1))


def blocks(
    size: Integers, born: Integers, died: Integers, landmarks: Integers, most: int
) -> Integers:
    """Up to `most`: those live at a landmark, then those with the most area on the timeline."""
    at_landmark = np.searchsorted(landmarks, born) < np.searchsorted(landmarks, died)
    area = size.astype(float) * (died - born)
    order = np.lexsort((-area, ~at_landmark))[:most]
    return np.sort(order[area[order] > 0])
