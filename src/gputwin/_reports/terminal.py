"""The short summary that ends a run."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gputwin._reports.report import Device, Report
from gputwin._units import format_size

_BAR = 12


def console(stderr: bool) -> Console:
    """Text is never taken for markup. Lines are not wrapped for a file or a log."""
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 1000
    return plain


def print_table(out: Console, table: Table) -> None:
    """Rich would pad each line to the table's width."""
    for line in out.render_lines(Padding(table, (0, 0, 0, 2), expand=False), pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        out.print(text, soft_wrap=True)


def show(report: Report) -> None:
    out = console(stderr=True)
    out.print()
    out.print(_headline(report))
    used = [device for device in report.devices if device.peak_reserved or device.out_of_memory]
    if used:
        print_table(out, _devices(used, out.options.ascii_only))
    if report.caveats:
        notes = Table.grid(padding=(0, 1))
        for caveat in report.caveats:
            notes.add_row(Text("caveat:", "yellow"), caveat)
        print_table(out, notes)


def _headline(report: Report) -> Text:
    if report.signal:
        outcome = f"killed by {report.signal}", "bold red"
    elif report.exit_code:
        outcome = f"failed with exit code {report.exit_code}", "bold red"
    else:
        outcome = "finished", "bold green"
    count, processes = len(report.devices), len(report.processes)
    where = f"{count} virtual {report.devices[0].name}"
    if not processes:
        where += ", which nothing used"
    elif processes > 1:
        where += f", used by {processes} processes"
    return Text.assemble(
        ("gputwin: ", "bold"), outcome, f" after {report.seconds:.1f} s on {where}"
    )


def _devices(devices: list[Device], ascii_only: bool) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for title in "GPU", "peak allocated", "peak reserved", "capacity":
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("used, with the context", no_wrap=True)
    full, empty = "#-" if ascii_only else "█░"
    for device in devices:
        share = (device.peak_reserved + device.overhead) / device.capacity
        filled = max(round(share * _BAR), 1)
        colour = "red" if device.out_of_memory else "yellow" if share > 0.9 else "green"
        label = ("out of memory", "bold red") if device.out_of_memory else f"{share:.1%}"
        bar = Text.assemble((full * filled, colour), (empty * (_BAR - filled), "dim"), " ", label)
        sizes = device.peak_allocated, device.peak_reserved, device.capacity
        table.add_row(str(device.index), *map(format_size, sizes), bar)
    return table
