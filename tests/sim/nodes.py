"""The simulated processes. They mirror Driver and Dispatcher."""

from collections import defaultdict, deque

from kvbaton.core.config import EngineConfig
from kvbaton.core.engine import Engine
from kvbaton.protocol import messages as m
from kvbaton.protocol.cache_groups import ONE_FULL_GROUP, longest_sequence
from kvbaton.protocol.features import FEATURES, Feature
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.lifecycle import Role, State
from kvbaton.protocol.record import BLOCK_TOKENS, Record, Sampling
from kvbaton_decode.policy import DecodePolicy
from kvbaton_prefill.policy import PrefillPolicy
from kvbaton_router.supervision.send_queue import WINDOW_BYTES
from kvbaton_router.supervision.supervisor import Supervisor
from tests.sim import invariants
from tests.sim.devices import CHECKPOINT_INTERVAL, ChecksumDevice, DeviceCrash, cache_groups
from tests.sim.links import WORKER_SILENCE_S
from tests.sim.tiers import SimTiers

CHECKED = True  # the checks take far longer than the logic


def fingerprint(weights=0):
    return Fingerprint(str(weights), *"........")


def quick_step_s(chunks):
    return 0.01 + 0.0005 * sum(chunk.length for chunk in chunks)


class Node:
    def __init__(self, world):
        self.world = world
        self.alive = True
        self.frozen = False
        self.links = {}
        self.skew_s = world.random.choice([0, 1000, 2000])  # no two clocks may be compared
        self._backlog = []

    @property
    def clock(self):
        return self.world.now + self.skew_s

    def act(self, event=None, *arguments):
        if self.alive and self.frozen:
            self._backlog.append((event, *arguments))
        elif self.alive:
            if event:
                event(*arguments)
            if self.alive:
                self.poll()

    def kill(self):
        if self.alive:
            self.alive = False
            for link in list(self.links.values()):
                link.close()

    def thaw(self):
        self.frozen = False
        backlog, self._backlog = self._backlog, []
        for call in backlog:
            self.act(*call)


class SimWorker(Node):
    def __init__(
        self, world, role, name, blocks=64, budget=32, weights=0, device=None, gap_s=0.25, **config
    ):
        super().__init__(world)
        self.name, self.budget = name, budget
        self.fatal_grammar = config.pop("fatal_grammar", None)
        self.step_s = config.pop("step_s", quick_step_s)
        self._on_exit = config.pop("on_exit", None)  # it is given this worker
        fatal_token, windows = config.pop("fatal_token", None), config.pop("windows", (None,))
        state_blocks = config.pop("state_blocks", 0)
        self.device = device or ChecksumDevice(blocks, weights, fatal_token, windows, state_blocks)
        interval = config.pop("checkpoint_interval", CHECKPOINT_INTERVAL)
        groups = cache_groups(self.device.windows, budget, self.device.state_blocks, interval)
        config["state_bytes"] = self.device.state_bytes
        if Feature.CACHE_GROUPS not in config.get("features", FEATURES):
            groups = ONE_FULL_GROUP
        max_len = longest_sequence(groups, blocks, config.pop("context", blocks * BLOCK_TOKENS))
        limits = (blocks, self.device.block_bytes, max_len, self.device.vocab_size)
        tier = config.pop("tier", None)
        self.tiers = SimTiers(self, tier) if tier else None
        config |= {"worker_id": name, "has_tiers": bool(tier)}
        config = EngineConfig(fingerprint(weights), *limits, cache_groups=groups, **config)
        policy = DecodePolicy(budget, gap_s, mixed=role is Role.MIXED)
        self.engine = Engine(
            config, PrefillPolicy(budget, gap_s) if role is Role.PREFILL else policy
        )
        invariants.watch_preemptions(self.engine)
        self.hello = m.Hello(
            name, role, "0", [0], 0, config.fingerprint, m.Endpoint(name, b"", 0, blocks),
            config.max_len, config.max_sequences, 30, config.features, config.max_running,
            stated_groups=groups, adapter_values=config.adapter_values,
            tier_blocks=tier.capacity if tier else 0,
        )  # fmt: skip
        self.plans = deque()
        self.reads = {}  # that may still write
        self.leased = defaultdict(set)  # blocks, by router and epoch, until the lease is revoked
        self.forgotten = set()
        self.compiling = set()
        self.checked_generation = 0  # of its cache
        self._free = set(range(blocks))

    def drain(self):
        self.act(self.engine.drain)

    def freeze(self):
        self.frozen = True
        for link in list(self.links.values()):
            self.world.after(WORKER_SILENCE_S, lambda link=link: self.frozen and link.time_out())

    def kill(self):
        if self.alive and self._on_exit:
            self._on_exit(self)
        super().kill()
        for router in self.world.routers:  # a link that it had yet to accept
            if link := router.links.get(self.name):
                link.close()

    def poll(self):
        for router, link in self.links.items():
            if link.congested:
                self.world.note("a worker held back for a slow router")
            self.engine.on_congestion(router, link.congested)
        actions = self.engine.poll(self.clock)
        for router, messages in actions.messages.items():
            self._note_leases(router, messages)
            self.links[router].to_router(messages)
        for each in actions.grammars_to_compile:
            self.compiling.add(each.seq_id)
            self.device.guides.open(each.seq_id, each.sampling, each.output, int)
            is_fatal = each.sampling.grammar == self.fatal_grammar
            ending = (self.kill,) if is_fatal else (self._compiled, each.seq_id)
            self.world.after(self.world.duration(0.03), self.act, *ending)
        for discarded in actions.grammars_to_discard:
            self.device.guides.close(discarded)
        for plan in actions.plans:
            assert self.compiling.isdisjoint(c.id for c in plan.chunks), "a step awaits a grammar"
            self.plans.append(plan)
            if len(self.plans) == 1:
                self._begin_step()
        for read in actions.reads:
            self.reads[read.id] = read
            until_data_s, _ = self.world.read_s(read)
            self.world.after(self.world.duration(until_data_s), self._fetch, read)
        if load := actions.adapter_to_load:
            self.device.adapters.begin_load(load)
            self.world.after(self.world.duration(0.05), self.act, self._loaded, load)
        if self.tiers:
            self.tiers.carry_out(actions)
        self.forgotten.update(actions.peers_to_forget)
        if CHECKED:
            invariants.check_worker(self)
            free = set(self.engine.pool.free)
            for block in free - self._free:
                self.device.poison(block)
            self._free = free
        if self.engine.state is State.STOPPED:
            self.kill()

    def _note_leases(self, router, messages):
        for message in messages:
            if isinstance(message, m.Lease):
                self.leased[router, message.epoch].update(message.blocks)
            elif isinstance(message, m.Revoked | m.Committed):
                self.leased.pop((router, message.epoch), None)

    def _compiled(self, seq_id):
        self.compiling.remove(seq_id)
        self.engine.on_compiled(seq_id)

    def _loaded(self, load):
        if load.router_id in self.links:
            self.device.adapters.end_load(load)
            self.engine.on_adapter_loaded(None)
        else:
            self.world.note("an adapter's router was lost during its load")
            self.engine.on_adapter_loaded("the link has ended")

    def _begin_step(self):
        took_s = self.world.duration(self.step_s(self.plans[0].chunks))
        self.world.after(took_s, self.act, self._end_step, took_s)

    def _end_step(self, took_s):
        # A step writes as late as it can, which is the worst case for leases and for reuse.
        try:
            results = self.device.runner.step(self.plans.popleft())
        except DeviceCrash:
            self.world.note("a request crashed a worker")
            self.kill()
            return
        self.world.random.shuffle(results)
        self.engine.on_step(results, took_s)
        if self.plans:
            self._begin_step()

    def _fetch(self, read):
        world = self.world
        source = next(worker for worker in world.workers if worker.name == read.source.name)
        if not self.alive:
            return
        if world.hold_reads or world.hang_reads:
            world.held_reads.append(lambda: self._fetch(read))
        elif source.alive and source.frozen:
            world.after(0.5, self._fetch, read)
        else:
            # As with RDMA, memory that the source has reused is read without complaint.
            ok = source.alive and not world.fail_reads and not world.random.random() < world.jitter
            num_written = len(read.written_blocks) if ok else len(read.written_blocks) // 2
            data = [source.device.read(block) for block in read.remote_blocks[:num_written]]
            state_blocks = read.state_blocks[: num_written - len(data)]
            state = source.device.read_state(read.remote_state) if state_blocks else None
            _, to_land_s = world.read_s(read)
            landing = (self._land, read, data, state_blocks, state, ok)
            world.after(world.duration(to_land_s), self.act, *landing)

    def _land(self, read, data, state_blocks, state, ok):
        for block, content in zip(read.local_blocks, data, strict=False):
            self.device.write(block, content)
        if state_blocks:
            self.device.write_state(state_blocks, read.first_state_page, state)
        del self.reads[read.id]
        if read.id in self.engine.destination.abandoned_reads:
            self.world.note("an abandoned read landed")
        peers = self.engine.fleet_cache.peers
        if read.id in peers.reads and read.id not in peers.open:
            self.world.note("an abandoned fetch landed")
        self.engine.on_read(read.id, ok)


class SimRouter(Node):
    def __init__(self, world, placement, worker_timeout_s, on_actions, **options):
        super().__init__(world)
        window_bytes = world.network.window_bytes if world.network else WINDOW_BYTES
        self.supervisor = Supervisor(
            placement, worker_timeout_s, world.targets, window_bytes, **options
        )
        self.submitted = []
        self.with_prompt_logprobs = set()
        self.left = set()  # the sequences whose clients have gone to resume elsewhere
        self.answered = []  # recalls
        self.audits = []  # that have ended
        self.update_times = defaultdict(list)  # by sequence: when it had new output or failed
        self._on_actions = on_actions
        self._id = len(world.routers)

    @property
    def findings(self):
        return [audit.finding for audit in self.audits]

    def submit(
        self,
        prompt,
        cache_salt="",
        siblings=None,
        prompt_logprobs=False,
        needs=(),
        arrived_at=None,
        adapter=None,
        priority=0,
        tenant="",
        weight=1.0,
        stream=("", 0),
        **sampling,
    ):
        arrived_at = self.world.now if arrived_at is None else arrived_at
        age = (arrived_at, f"{self._id}-{len(self.submitted):04}")
        sampling = Sampling(**{"logprobs": 0, **sampling})
        record = Record(age, list(prompt), len(prompt), sampling, cache_salt, needs=needs)
        record.adapter, record.priority = adapter, priority
        record.tenant, record.weight = tenant, weight
        record.stream_id, record.stream_choice = stream
        if adapter:
            record.needs += (Feature.ADAPTERS.value,)
        record.unscored = len(prompt) - 1 if prompt_logprobs else 0
        seq = self.supervisor.submit(record, [] if siblings is None else siblings)
        self.submitted.append(seq)
        if prompt_logprobs:
            self.with_prompt_logprobs.add(seq)
        self.world.after(0, self.act)
        return seq

    def submit_choices(self, prompt, n, **sampling):
        siblings = []
        for choice in range(n):
            self.submit(prompt, siblings=siblings, choice=choice, **sampling)
        return siblings

    def cancel(self, seq):
        self.act(self.supervisor.end, seq)

    def poll(self):
        actions = self.supervisor.poll(self.clock)
        for name, messages in actions.messages.items():
            self.links[name].to_worker(messages)
        for name in actions.full_links:
            if self._holds_records(name):
                self.world.note("a record waited for its link")
            self.links[name].await_drain()
        for seq in actions.updated:
            self.update_times[seq].append(self.world.now)
        self.answered += actions.answered
        self.audits += actions.audits
        if self._on_actions:
            self._on_actions(actions)
        if CHECKED:
            invariants.check_router(self.supervisor)

    def _holds_records(self, name):
        return self.supervisor.fleet.workers[name].send_queue.num_held > 0
