"""`python -m tests.sim.planning`: `kvbaton plan`'s estimates of goodput, beside the simulator's.

`accuracy` compares the two at 16 workers, and exits with 1 if one is over 20% off.
`splitting` compares split, adaptive and mixed fleets of 8 to 64 H100s, and draws them.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.core.plan import Chunk
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import MemoryPlan
from kvbaton.models.options import ModelOptions
from kvbaton.targets import Targets
from kvbaton_cli.tools.bench.traces import Entry, read_trace
from kvbaton_cli.tools.plan import goodput as estimates
from kvbaton_cli.tools.plan import plot
from kvbaton_cli.tools.plan.memory import MemoryPlanner, find_card
from kvbaton_cli.tools.plan.profile import VERSION, DecodeStep, PrefillStep, Profile, read_profile
from kvbaton_cli.tools.plan.step_times import fit_step_times
from kvbaton_cli.tools.plan.worker_model import WorkerModel
from kvbaton_cli.tools.plan.workload import Workload
from kvbaton_router.supervision.placement import Placement
from tests.sim import fleets, load
from tests.sim.fleets import Fleet, Machine
from tests.sim.goodput import LENGTHS

EXAMPLE = Path(__file__).parents[2] / "examples/plan/Llama-3.1-8B"
TOLERANCE = 0.2


class Hardware(NamedTuple):
    """A worker as the simulator runs it, and what the planner is told of it."""

    machine: Machine
    profile: Profile
    memory: MemoryPlan
    transfer_bytes_per_s: float


def cpu(blocks=2048):
    """SmolLM2-135M on one core. The planner sees only a few samples of the simulator's steps."""

    def ms(start, length, count=1):
        return 1000 * load.step_s([Chunk(0, start, length, [], length == 1)] * count)

    decodes = [(1, 100), (4, 100), (16, 64), (64, 64), (8, 600), (32, 150)]
    prefills = [(64, 0), (85, 85), (102, 460)]
    profile = Profile(
        version=VERSION,
        ranks=1,
        decode_steps=[DecodeStep(count, start, ms(start, 1, count)) for count, start in decodes],
        prefill_steps=[PrefillStep(length, start, ms(start, length)) for length, start in prefills],
    )
    memory = MemoryPlan(
        "", "", 0, blocks, 368_640, 8192, 8192, 512, "", load.COSTS, max_running=256
    )
    return _hardware(load.step_s, profile, memory, gbps=10)


def h100():
    """Llama-3.1-8B. Both sides take their steps from the curve through the measured ones."""
    config = ModelConfig.read(Checkpoint(EXAMPLE))
    memory = MemoryPlanner(config, ModelOptions(), find_card("H100"), threads=1).fit(1).plan
    profile = read_profile(EXAMPLE / "h100.json")
    times = fit_step_times(profile, memory.costs)

    def step_s(chunks):
        return times.step_s(fleets.batch_of(chunks)) if chunks else 0

    return _hardware(step_s, profile, memory, gbps=400)


def _hardware(step_s, profile, memory, gbps):
    bytes_per_s = gbps * 1e9 / 8
    block_read_s = memory.block_bytes / bytes_per_s
    machine = Machine(step_s, memory.costs, memory.blocks, memory.max_batch_tokens, block_read_s)
    return Hardware(machine, profile, memory, bytes_per_s)


class Case(NamedTuple):
    """A trial counts the requests of `seconds`. Its warm-up must outlast a usual request."""

    hardware: Hardware
    lengths: list
    targets: Targets
    seconds: float
    warm_up_s: float

    def worker(self):
        _, profile, memory, bytes_per_s = self.hardware
        workload = Workload([Entry(*each) for each in self.lengths])
        times = fit_step_times(profile, memory.costs)
        return WorkerModel(times, memory, workload, self.targets, bytes_per_s)

    def fleet(self, layout, num_workers):
        """Split and adaptive fleets are divided as the planner advises."""
        if layout == "mixed":
            return Fleet(mixed=num_workers)
        return Fleet(*estimates.best_split(self.worker(), num_workers), Placement(layout))

    def estimate(self, fleet):
        return estimates.goodput(self.worker(), estimates.Fleet(*fleet[:3]))

    def passes(self, fleet, rate):
        trial = (self.targets, self.lengths, rate, self.seconds, self.warm_up_s)
        return fleets.share_within_targets(self.hardware.machine, fleet, *trial) >= 0.9

    def simulate(self, fleet):
        return fleets.goodput(lambda rate: self.passes(fleet, rate), self.estimate(fleet))


def accuracy(trace):
    cases = {
        "CPU, 768 in, 32 out": Case(cpu(), LENGTHS["long"], Targets(), 100, 20),
        "CPU, 256 in, 128 out": Case(cpu(), LENGTHS["even"], Targets(), 60, 40),
        "CPU, five lengths": Case(cpu(), LENGTHS["varied"], Targets(4, 0.15), 50, 20),
        "CPU, 32 in, 400 out, a small pool": Case(cpu(blocks=192), [(32, 400)], Targets(1), 60, 30),
        "H100, 3,000 in, 60 out": Case(h100(), [(3000, 60)], Targets(0.5, 0.04), 6, 2),
        "H100, 12,000 in, 150 out": Case(h100(), [(12000, 150)], Targets(2, 0.1), 25, 10),
    }
    if trace:
        entries = read_trace(trace, 1000, 4, 4096)
        lengths = [(each.prompt_tokens, each.output_tokens) for each in entries]
        cases["CPU, the trace over 4"] = Case(cpu(), lengths, Targets(), 60, 30)
    ratios = []
    for name, case in cases.items():
        for layout in ("mixed", "split"):
            fleet = case.fleet(layout, 16)
            estimated, simulated = case.estimate(fleet), case.simulate(fleet)
            ratios.append(estimated / simulated if simulated else 0)
            figures = f"plan {estimated:.1f}, simulator {simulated:.1f}, ratio {ratios[-1]:.2f}"
            print(f"{name}, {estimates.Fleet(*fleet[:3])}: {figures}", flush=True)
    return any(abs(ratio - 1) > TOLERANCE for ratio in ratios)


def splitting(simulated_sizes, plot_path):
    sizes, panels = (8, 16, 32, 64), []
    for targets in (Targets(0.08, 0.05), Targets(0.25, 0.05), Targets(0.25, 0.025)):
        title = f"TTFT {1000 * targets.first_token_s:g} ms, gap {1000 * targets.token_gap_s:g} ms"
        estimated, simulated = (
            {"mixed": [], "split": []},
            {"mixed": [], "split": [], "adaptive": []},
        )
        for size in sizes:
            case = Case(h100(), [(2048, 128)], targets, max(2.5, 48 / size), warm_up_s=3)
            cells = [str(estimates.Fleet(*case.fleet("split", size)[:3]))]
            for layout, points in estimated.items():
                rate = case.estimate(case.fleet(layout, size))
                points.append((size, rate / size))
                cells.append(f"plan {layout} {rate:.0f}")
            for layout, points in simulated.items() if size in simulated_sizes else ():
                rate = case.simulate(case.fleet(layout, size))
                points.append((size, rate / size))
                cells.append(f"simulator {layout} {rate:.0f}")
            print(f"{title}, {size} GPUs: {', '.join(cells)}", flush=True)
        panels.append(_panel(title, estimated, simulated))
    titles = [
        "Simulation: the goodput of mixed and split fleets of H100s",
        "Llama-3.1-8B, 2,048 tokens in and 128 out. Steps take the times measured on one H100.",
    ]
    if plot_path:
        plot_path.write_text(plot.draw(titles, panels, share_y=True))


def _panel(title, estimated, simulated):
    colors = {"mixed": plot.BLUE, "split": plot.ORANGE, "adaptive": plot.GREEN}
    lines = [plot.Line(name.title(), points, colors[name]) for name, points in simulated.items()]
    for name, points in estimated.items():
        lines.append(plot.Line(f"{name.title()}, by plan", points, colors[name], is_reference=True))
    return plot.Panel(title, "GPUs", "Requests/s for each GPU", lines, x_is_logarithmic=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "splitting"])
    parser.add_argument("--trace", type=Path, help="one more workload, for accuracy")
    parser.add_argument("--simulate", type=int, nargs="*", default=[8, 16, 64], metavar="GPUS")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if arguments.part == "accuracy":
        return accuracy(arguments.trace)
    return splitting(arguments.simulate, arguments.plot)


if __name__ == "__main__":
    sys.exit(main())
