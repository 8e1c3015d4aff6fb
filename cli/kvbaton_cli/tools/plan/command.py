"""The `plan` command."""

from pathlib import Path
from typing import Annotated

from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import CommonFlags, Model, WorkerFlags
from kvbaton_cli.tools.plan.flags import LoadFlags, MachineFlags


def plan(
    model: Model,
    machine: MachineFlags,
    load: LoadFlags,
    *,
    json_file: Annotated[
        Path | None, flag("json", "Also write the plan to this JSON file.")
    ] = None,
    plot: Annotated[Path | None, flag("plot", "Draw the goodput to this .svg file.")] = None,
    helm_values: Annotated[
        Path | None, flag("helm-values", "Also write the Helm chart's values to this file.")
    ] = None,
    common: CommonFlags,
    flags: WorkerFlags,
) -> None:
    """Work out a worker's memory, and how many workers a load needs.

    It loads no weights. The number of workers needs --profile. It takes all of a worker's flags,
    and uses those that change the memory or the steps.
    """
    # Every command imports this module, and most have no use for numpy.
    from kvbaton_cli.tools.plan.planning import Outputs, run_plan

    run_plan(model, machine, load, Outputs(json_file, plot, helm_values), common, flags)
