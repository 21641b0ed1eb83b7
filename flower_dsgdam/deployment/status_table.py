"""The table of `dsgdam status`."""

from rich.table import Column, Table
from rich.text import Text

from flower_dsgdam.deployment.status import PeerStatus
from flower_dsgdam.distributed.backends.grpc.link_state import UP
from flower_dsgdam.report.metrics import format_main_metrics


def render_status_table(statuses: dict[str, PeerStatus]) -> Table:
    titles = ("device", "state", "step", "steps/s", "metrics", "links")
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for name, status in statuses.items():
        throughput = status.steps_per_second
        cells = (
            name,
            status.state_label,
            "" if status.step is None else f"{status.step}/{status.target_step}",
            "" if throughput is None else f"{throughput:.{0 if throughput >= 10 else 2}f}",
            "\n".join(format_main_metrics(status.metrics)),
            _format_links(status.links) or status.reason or "",
        )
        table.add_row(*map(Text, cells))
    return table


def _format_links(links: dict[str, str]) -> str:
    connected = [neighbor for neighbor, state in links.items() if state == UP.detail]
    lines = [f"up: {', '.join(connected)}"] if connected else []
    lines += [f"{neighbor}: {state}" for neighbor, state in links.items() if state != UP.detail]
    return "\n".join(lines)
