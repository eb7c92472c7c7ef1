"""The table of `memory_summary()`, character for character as PyTorch prints it."""

from collections.abc import Mapping

_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "requested_bytes": "Requested memory",
    "reserved_bytes": "GPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "GPU reserved segments",
    "inactive_split": "Non-releasable allocs",
    "oversize_allocations": "Oversize allocations",
    "oversize_segments": "Oversize GPU segments",
}
_COLUMNS = "current", "peak", "allocated", "freed"
_WIDTH = 75


def render(stats: Mapping[str, int], device: int, abbreviated: bool) -> str:
    failures, retries = stats.get("num_ooms", 0), stats.get("num_alloc_retries", 0)
    lines = [
        "=" * _WIDTH,
        f"{'':18}PyTorch CUDA memory summary, device ID {device}",
        "-" * _WIDTH,
        f"{'':12}CUDA OOMs: {failures:<13}|{'':8}cudaMalloc retries: {retries}",
        "=" * _WIDTH,
        "        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed",
    ]
    for key, title in _ROWS.items():
        rows = {key if key.startswith("oversize") else f"{key}.all": title}
        if key not in rows and not abbreviated:
            rows |= {f"{key}.{size}_pool": f"      from {size} pool" for size in ("large", "small")}
        values = [[stats.get(f"{row}.{column}", 0) for column in _COLUMNS] for row in rows]
        lines.append("-" * _WIDTH)
        for label, numbers in zip(rows.values(), values, strict=True):
            cell = _size if key.endswith("bytes") else _count
            lines.append(" | ".join([f" {label:<21}", *map(cell, numbers, values[0])]))
    lines.append("=" * _WIDTH)
    return "".join(f"|{line:<{_WIDTH}}|\n" for line in lines)


# The first row of a group chooses each column's unit.


def _size(value: int, total: int) -> str:
    power = sum(total >= 768 * 1024**n for n in range(1, 6))
    return f"{value >> 10 * power:6} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]:3}"


def _count(value: int, total: int) -> str:
    power = sum(total >= 750 * 1000**n for n in (1, 2))
    return f"{value // 1000**power:7} {' KM'[power]} "
