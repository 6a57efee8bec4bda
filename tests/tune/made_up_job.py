"""A job that exists only as numbers on a virtual clock, for the real search to run against."""

import functools
import math
import random
from dataclasses import dataclass, field

from msgspec.structs import replace
from planted import RECORDINGS

from whyidle import api, readers
from whyidle.model.plan import Setup
from whyidle.model.terms import JobTerms, RunLength
from whyidle.model.trial import BlockResult, Checked, FixState, Totals, TrainingLoader
from whyidle.tune.blocks import Rhythm
from whyidle.tune.examination import Examination
from whyidle.tune.failure import OUT_OF_MEMORY, JobError, OutOfTimeError
from whyidle.tune.policy import Policy
from whyidle.tune.runner import Runner
from whyidle.tune.search import Search
from whyidle.tune.tally import Tally


@dataclass
class Effect:
    """What a fix does to the job. A finding names each one, in the order that they are given."""

    speedup: float = 1
    # "crashes", "crashes from the start", "gives up", "no effect", "needs a start",
    # "other batches" or "diverges".
    fault: str | None = None
    after_calls: int = 0  # With the fix on, before it crashes or gives up.
    one_off_s: float = 0
    filling_calls: int = 0  # With the fix on in one start, before it gains.
    predicted: float = 1.1  # By its finding.


@dataclass
class Learner:
    """How a job with a loader of eight samples a batch learns, as its batch and rate grow."""

    steps: int = 2000
    counted_in: str | None = "epochs"
    can_shorten: bool = True
    critical_ratio: float = 8  # Beyond this, a larger batch learns no more in an update.
    exponent: float = 1  # The rate that it needs is the ratio to this power.
    lag_samples: float = 0  # That a larger batch wastes at first.
    floor_per_ratio: float = 0  # A larger batch leads at first, and ends this much higher.
    examples: int = 10**6
    sample_share: float = 0.03  # Of the plain step's time, which grows with the batch.

    def progress(self, samples, ratio, scale):
        mismatch = abs(math.log(scale / ratio**self.exponent))
        return samples * min(self.critical_ratio / ratio, 1) * math.exp(-mismatch)

    def loss(self, progress, ratio=1):
        usual = 1 + 9 / (1 + max(progress, 0)) ** 0.2
        return usual + self.floor_per_ratio * (ratio - 1) * math.log2(
            (1 + abs(progress)) / 7 / self.steps
        )

    @property
    def epoch_batches(self):
        return self.examples // 8 if self.examples < 10**6 else None

    @property
    def wanted(self):
        return {}

    def read(self, readings, later=None, edited=None):
        ratio = later.samples / 8 if later else 1
        shrinks = self.counted_in != "updates" or self.can_shorten
        steps = self.counted_in and round(self.steps / (ratio if shrinks else 1))
        length = RunLength(self.counted_in, steps)
        return JobTerms(length, self.can_shorten, own_batch_size=8)


def value_of(labels, name, usual):
    values = [float(each.partition("=")[2]) for each in labels if each.startswith(f"{name}=")]
    return values[-1] if values else usual


@functools.cache
def recorded():
    recording = readers.read_file(RECORDINGS / "forced_gc.whyidle")
    return recording, api.diagnose(recording)


@dataclass
class World:
    """The launcher of such jobs, and the clock."""

    effects: dict[str, Effect]
    seed: int = 0
    step_s: float = 0.02
    start_s: float = 5
    noise: float = 0.03  # The deviation of a block's pace.
    bursts: float = 0  # The chance, at each block, that a neighbour halves or restores the pace.
    length_calls: float = math.inf
    learner: Learner | None = None
    checks_slowdown: float = 1
    storing_ns: int = 0
    most_jobs: float = math.inf  # That fit in memory.
    jobs: list = field(default_factory=list)
    clock_s: float = 0
    is_loaded: bool = False
    orders: list = field(default_factory=list)  # The fixes in force in each block, and the block.

    def __post_init__(self):
        self.chance = random.Random(self.seed)

    def now_s(self):
        return self.clock_s

    def start(self, applied, first, harmless):
        self.clock_s += self.start_s
        self.jobs = [each for each in self.jobs if not each.is_over]
        if len(self.jobs) >= self.most_jobs:
            raise JobError(OUT_OF_MEMORY, [])
        self.jobs.append(MadeUpJob(self, applied))
        return self.jobs[-1]

    def incidents(self):
        return []

    def failure(self, reason):
        return JobError(reason, [])

    def call_s(self, labels):
        self.is_loaded ^= self.chance.random() < self.bursts
        speedup = math.prod(self.effects.get(each, Effect()).speedup for each in labels)
        luck = math.exp(self.chance.gauss(0, self.noise))
        if self.learner:
            speedup /= 1 + self.learner.sample_share * (value_of(labels, "batch_size", 8) / 8 - 1)
        return self.step_s / speedup * luck * (1 + self.is_loaded)

    def search(self, budget_s=600, allowed="numerics", **policy):
        runner = Runner(self, budget_s)
        shuffler = random.Random(self.seed + 1)
        tally = Tally(runner, lambda _: None, lambda _: None, shuffler=shuffler)
        search = Search(tally, Policy(allowed, **policy))
        search.run()
        search.withdraw_what_gave_up()
        return search


class MadeUpJob:
    def __init__(self, world, applied):
        self.world, self.applied, self.start_s = world, applied, world.start_s
        self.calls, self.longest_step_s, self.is_over = 0, world.step_s, False
        self.switched_off, self.number, self.calls_with = {}, 0, {}
        self.progress = self.snapshot = 0

    def order(self, block):
        self.number += 1

    def close(self):
        self.is_over = True

    def lines_of_fixes(self):
        return {}

    def results(self, block, patience_s, until_s):
        world, labels = self.world, [*self.applied.labels, *Setup(block.fixes).labels]
        world.orders.append((labels, block))
        call_s = world.call_s([each for each in labels if self.gains(each, block)])
        call_s *= world.checks_slowdown if block.replay else 1
        least = max(block.least_s / call_s, min(block.least_calls, block.most_s / call_s), 1)
        timed = min(
            block.timed_calls * math.ceil(least / block.timed_calls), block.most_calls or 1e9
        )
        left = world.length_calls - self.calls - block.settle_calls
        self.is_over, timed = timed > left, int(min(timed, left))
        self.calls += block.settle_calls + timed
        world.clock_s += (block.settle_calls + timed) * call_s + 0.02
        new = (each for each in labels if each in world.effects and each not in self.calls_with)
        world.clock_s += sum(world.effects[each].one_off_s for each in new)
        if world.clock_s > until_s:
            world.clock_s = until_s
            raise OutOfTimeError
        faults = self.faults_of(labels, block.settle_calls + timed)
        return [self.result(block, labels, faults, timed, call_s)] * (timed > 0), []

    def gains(self, label, block):
        calls = self.calls_with.get(label, 0) + block.settle_calls
        is_filled = calls >= self.world.effects.get(label, Effect()).filling_calls
        return is_filled and label not in self.switched_off

    def faults_of(self, labels, calls):
        faults = {}
        for label in set(labels) & self.world.effects.keys():
            effect = self.world.effects[label]
            self.calls_with[label] = self.calls_with.get(label, 0) + calls
            if self.calls_with[label] > effect.after_calls:
                faults[label] = effect.fault
        for label, fault in faults.items():
            is_applied = label in self.applied.labels
            if fault == "crashes" or (fault == "crashes from the start" and is_applied):
                raise JobError("it ended with exit code 1", [])
            if fault == "gives up":
                self.switched_off[label] = "switched itself off in step 9: it cannot cope"
        return faults

    def result(self, block, labels, faults, timed, call_s):
        states = []
        for label in (
            each for each in labels if each not in Setup(flags=self.applied.flags).labels
        ):
            idle = "the job has that setting already" if faults.get(label) == "no effect" else None
            obstacle = self.switched_off.get(label, idle)
            states.append(FixState(*label.split("="), obstacle, label in self.switched_off, -1))
        needs_a_start = [
            n for n, each in self.world.effects.items() if each.fault == "needs a start"
        ]
        offset = 1000 * ("other batches" in faults.values())
        losses = [
            "nan" if "diverges" in faults.values() else repr(1 + 1 / step + offset / 1e6)
            for step in range(1, timed + 1)
        ]
        size, learner = round(value_of(labels, "batch_size", 8)), self.world.learner
        if learner:
            losses = list(
                map(repr, self.learn(block, size, value_of(labels, "lr_scale", 1), timed))
            )
        checked = Checked(
            batches=[offset + step for step in range(timed)],
            losses=losses,
            sizes=[(size, 0, 1)] * timed,
            is_set_aside=block.replay == "held",
            rewound=bool(block.replay),
        )
        return BlockResult(
            number=self.number,
            world_size=1,
            calls_so_far=self.calls,
            took_ns=round(1e9 * timed * call_s),
            timed=Totals(timed, timed),
            whole=Totals(*[block.settle_calls + timed] * 2),
            graph_runtime=False,
            fixes=states,
            ended=self.is_over,
            unswitchable=[each.partition("=")[0] for each in needs_a_start],
            samples=size,
            storing_ns=self.world.storing_ns,
            loader=learner
            and TrainingLoader(
                0, False, size, learner.examples, epoch_batches=learner.epoch_batches
            ),
            checked=checked if block.checks else None,
        )

    def learn(self, block, size, scale, calls):
        """Gives the loss of each step."""
        learner, chance = self.world.learner, self.world.chance
        if block.replay == "held":
            return [
                learner.loss(self.progress, size / 8) * math.exp(chance.gauss(0, 0.001))
            ] * calls
        self.snapshot = self.progress if block.moves_snapshot else self.snapshot
        began = self.snapshot if block.replay == "train" else self.progress
        began -= learner.lag_samples * (size > 8 and block.replay == "continued")
        each = learner.progress(size, size / 8, scale)
        self.progress = began + each * calls
        return [learner.loss(began + each * step, size / 8) for step in range(calls)]

    def examine(self, baseline, diagnosis):
        recording, report = recorded()
        findings = [
            replace(report.findings[0], fixes=[label], predicted=(1, effect.predicted))
            for label, effect in self.world.effects.items()
            if label not in baseline.setup.labels and not label.startswith("flag")
        ]
        report, rhythm = replace(report, findings=findings), Rhythm(diagnosis.step_s, 1, True)
        examined = Examination(
            baseline, report, recording, recording.leading_run, diagnosis, rhythm
        )
        examined.terms_reader = self.world.learner or Learner(counted_in=None)
        return examined
