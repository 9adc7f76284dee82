"""Estimates as text."""

from collections.abc import Mapping, Sequence

from estimator.bounds import Estimate, LaunchEstimate, Line, Role
from estimator.cards import CALIBRATED, Card


def heading(card: Card) -> str:
    caveat = "" if card.name == CALIBRATED else f", with constants fitted on an {CALIBRATED}"
    return f"Estimated for an {card.name} of {card.sms} SMs{caveat}. Nothing here was measured."


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first columns are aligned left, and the numbers after them right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = [
        [cell.ljust(widths[n]) if n < text_columns else cell.rjust(widths[n]) for n, cell in enumerate(row)]
        for row in rows
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def largest_first(figures: Mapping[str, float], digits: int) -> str:
    ranked = sorted(figures.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {value:,.{digits}f}" for name, value in ranked if round(value, digits))


def spent(part: Role | Line) -> str:
    return f"{part['instructions']:,.0f} instructions; cycles {largest_first(part['cycles'], 0)}"


def launch_lines(launch: LaunchEstimate, source_lines: int) -> list[str]:
    instruction = ", wgmma" if launch.uses_wgmma else ", mma.sync" if launch.mma_flops else ""
    memory = f"DRAM reads {launch.dram_read_bytes / 1e6:,.1f} MB and writes {launch.dram_write_bytes / 1e6:,.1f}"
    memory += f", L2 reads {launch.l2_read_bytes / 1e6:,.1f}"
    memory += (
        f"; {launch.traced_blocks:,} blocks traced" if launch.roles else f"; {launch.dependent_trips} dependent trips"
    )
    if launch.bytes_in_flight:
        memory += f"; {launch.bytes_in_flight / 1024:.0f} KiB in flight for each SM"
    lines = [
        f"  {launch.kernel}: estimated {launch.estimated_us:,.1f} us; {launch.busy_blocks:,} of {launch.blocks:,} "
        f"blocks busy, {launch.waves:.2f} waves{instruction}",
        f"    bounds, us      {largest_first(launch.bounds_us, 1)}",
        f"    memory          {memory}",
    ]
    if launch.mma_flops:
        lines[1] += f"; the power limit adds {launch.throttle_us:,.1f}"
    if launch.pass_cycles:
        lines.append(f"    cycles a pass   {largest_first(launch.pass_cycles, 0)}")
    for role in launch.roles:
        lines.append(f"    {role['name']:<15} {spent(role)}")
        lines += [f"      {line['source']:<32} {spent(line)}" for line in role["lines"][:source_lines]]
    return lines


def text_of(estimate: Estimate, source_lines: int = 0) -> str:
    summary = f"{estimate.shape}: estimated {estimate.estimated_us:,.1f} us, bound by {estimate.bound}"
    if estimate.over_roofline:
        summary += f"; {estimate.over_roofline:.2f}x the roofline"
        summary += f" (tensor {estimate.tensor_us:,.1f} us, DRAM {estimate.dram_us:,.1f})"
    return "\n".join([summary, *(line for launch in estimate.launches for line in launch_lines(launch, source_lines))])
