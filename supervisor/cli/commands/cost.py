"""`cost`: what was paid, against on-demand, and where the time went."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import click

from supervisor.cli import output, wording
from supervisor.cli.connecting import connect
from supervisor.cli.options import choice_options, json_option, optional_job_argument
from supervisor.cli.output import Block, Cell, Styled, Table
from supervisor.cli.wording import dollars
from supervisor.client import Cost, Costs
from supervisor.times import span

_ROWS_SHOWN = 30  # on a terminal
_PHASES = ("waiting", "booting", "restoring", "useful", "checkpointing", "lost")
# Words that a spreadsheet turns into a date or a truth value, such as sep-2 and March2030.
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|"
    "oct(ober)?|(nov|dec)(ember)?"
)
_NOT_TEXT = re.compile(rf"true|false|({_MONTH})[-/. ]*\d[-/.,: \d]*", re.IGNORECASE)


@click.command()
@optional_job_argument
@choice_options
@click.option("--csv", "as_csv", is_flag=True, help="Print the rows alone, for a spreadsheet.")
@json_option
def cost(job: str | None, by: str | None, as_csv: bool, as_json: bool, **whose: Any) -> None:
    """Show what jobs cost, against on-demand."""
    if as_csv and as_json:
        raise click.UsageError("choose one of --csv and --json")
    brief = output.is_terminal(sys.stdout) and not as_csv and not as_json
    costs = connect().cost(job, by=by, limit=_ROWS_SHOWN + 1 if brief else None, **whose)
    rows = costs.totals if by else costs.jobs
    if as_json:
        output.print_json(costs)
    elif as_csv:
        _print_csv(rows, list(costs.total.json))
    elif not (rows or costs.retired):
        output.show("No jobs match." if any(whose.values()) else "No jobs, so no cost.")
    else:
        output.show(*_report(costs, rows, by, brief))
    if costs.omits_retired:
        output.note("Note: jobs past timing.keep_history count only in the total of all jobs.")


def _report(costs: Costs, rows: list[Cost], by: str | None, brief: bool) -> Iterator[Block]:
    shown = rows[:_ROWS_SHOWN] if brief else rows
    names = [wording.heading(by), ">JOBS"] if by else ["ID", "NAME"]
    columns = [*names, ">COST", ">ON-DEMAND", ">SAVED", ">USEFUL", ">LOST"]
    yield Table(columns, [_row(each, by) for each in shown])
    if len(shown) < len(rows):
        yield "There are more, which --csv lists and the totals include."
    if costs.retired:
        yield f"The totals include {dollars(costs.retired.cost)} for jobs too old to be listed."
    yield ""
    yield Table(["", ""], [(Styled(label, "bold"), v) for label, v in _summary(costs.total)])


def _row(row: Cost, by: str | None) -> list[Cell]:
    of_total = [row.name or wording.NOTHING, f"{row.job_count:,}"]
    return [
        *(of_total if by else [row.id or "", wording.named(row.name, row.values)]),
        dollars(row.cost),
        dollars(row.on_demand_cost),
        wording.NOTHING if row.saving_fraction is None else f"{row.saving_fraction:.0%}",
        span(row.useful_s),
        span(row.lost_s),
    ]


def _summary(total: Cost) -> Iterator[tuple[str, Cell]]:
    yield "Machines", f"{dollars(total.cost)} for {_hours(total.billed_hours)} billed"
    yield "On-demand", f"{dollars(total.on_demand_cost)} for the same work, never interrupted"
    share = "" if total.saving_fraction is None else f" ({abs(total.saving_fraction):.0%})"
    if total.saving >= 0:
        yield "Saved", Styled(dollars(total.saving) + share, "green")
    else:
        yield "Saved", Styled(f"nothing: it cost {dollars(-total.saving)}{share} more", "yellow")
    if total.break_even_hours:
        yield "Break-even", f"at {_hours(total.break_even_hours)} billed, at the prices paid"
    yield "Time", ", ".join(f"{span(getattr(total, f'{phase}_s'))} {phase}" for phase in _PHASES)
    for label in ("Storage", "Egress"):
        estimate = getattr(total, f"{label.lower()}_estimate")
        yield label, f"{dollars(estimate)} (an estimate, not counted above)"


def _hours(hours: float) -> str:
    return f"{hours:,.1f} h" if hours >= 1 else span(hours * 3600)


def _print_csv(rows: list[Cost], columns: list[str]) -> None:
    import csv
    import io

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_cell(row.json[column]) for column in columns] for row in rows)
    click.echo(text.getvalue().encode(), nl=False)


def _cell(value: str | float | dict[str, str] | None) -> str | float | None:
    """A spreadsheet takes other text for a formula, a number or a date, unless it starts with '."""
    if isinstance(value, dict):
        return _cell(" ".join(f"{name}={text}" for name, text in value.items()) or None)
    if isinstance(value, str):
        return value if value[:1].isalpha() and not _NOT_TEXT.fullmatch(value) else f"'{value}"
    return value and round(value, 6)
