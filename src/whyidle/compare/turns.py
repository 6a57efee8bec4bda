"""Runs the old and the new version over the same steps, in turns, and then diagnoses both."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from whyidle.compare import results
from whyidle.compare.speed import FEWEST_PAIRS, Round, Speed
from whyidle.compare.starts import NEW, OLD, Start
from whyidle.model.tuning import Unit
from whyidle.tune import blocks, proof
from whyidle.tune.examination import Baseline, Examination
from whyidle.tune.runner import CrowdedError, Runner
from whyidle.tune.terms import read_terms
from whyidle.tune.work import common_unit

SHORTEST_TURN_S, FASTEST_GROWTH = 0.06, 4
# Shares of the budget. Results are compared for the first at least, since a fault may come late.
LEAST_SHARE, MOST_SHARE, MOST_SHARE_BEFORE_RECHECKS = 1 / 3, 0.85, 0.45
ENOUGH_PAIRS = {"turns": 12, "starts": 4}
NARROW, NARROW_SHARE_OF_GAIN = 1.2, 0.2  # Times the least width, or of a large gain.
WIDEST_IF_CLEAR = 0.085  # Of an interval that already shows which version is faster.
DIAGNOSIS_CALLS, DIAGNOSIS_S = 45, 2.5
PAST_AN_EPOCH = 1.2
SAME_SIZE = 0.05
LOOK_EVERY_S = 1.0
RECHECK_IN_STARTS = 1.3  # A pair of starts in 32 bits with some steps, over the first pair alone.


@dataclass
class Turns:
    runner: Runner
    budget_s: float
    say: Callable[[str], None]
    rounds: list[Round] = field(default_factory=list)
    diagnoses: dict[str, Examination] = field(default_factory=dict)  # By "old" and "new".
    run_steps: int | None = None  # Of the new version, as its source tells.
    unit: Unit = "steps"
    ratio: float = 1  # The work in a new step, over that in an old one.
    _share: float = MOST_SHARE

    @property
    def speed(self) -> Speed:
        return Speed(self.rounds, "turns" if self.runner.most_jobs > 1 else "starts", self.unit)

    def run(self) -> None:
        while not self.rounds or self._wants_another_round():
            try:
                self._run_round()
            except CrowdedError:
                self.rounds.clear()
            self.runner.close()

    def _wants_another_round(self) -> bool:
        starting_s = sum(each.startup_s for each in self.rounds[-1])
        if not self.rounds[0][0].turns or self._turns_left_s() < starting_s:
            return False
        return not (self.diagnoses and self._is_settled())

    def _turns_left_s(self) -> float:
        share = MOST_SHARE if self.runner.most_jobs == 1 else self._share
        until_s = min(share * self.budget_s, MOST_SHARE * self.budget_s - self._recheck_s())
        return until_s - self.runner.elapsed_s - self._diagnoses_s() * (not self.diagnoses)

    def _diagnoses_s(self) -> float:
        call_s = sum(each.latest.call_s for each in self.rounds[-1])
        return min(2 * DIAGNOSIS_S + DIAGNOSIS_CALLS * call_s, self.budget_s / 3)

    def _recheck_s(self) -> float:
        """Return the time to keep for running both in 32 bits, if their results call for that."""
        old, new = (each.ranks[0] for each in self.rounds[0])
        starts_s = sum(each.startup_s for each in self.rounds[0])
        may_fit = (old.has_low_precision or new.has_low_precision) and self.runner.left_s > starts_s
        is_due = may_fit and results.agreement(old, new).results == "close"
        return RECHECK_IN_STARTS * starts_s * is_due

    def _run_round(self) -> None:
        self.say("starting both versions" + " again" * bool(self.rounds))
        old = Start(self.runner, OLD)
        if self.runner.most_jobs == 1:
            return self._run_one_after_the_other(old)
        new = Start(self.runner, NEW)
        if not (old.has_ended or self.runner.turn_to(OLD)):
            self.say("the two cannot run side by side, so whole starts take turns")
            self.rounds.clear()
            return self._note_work(old, new)
        self._note_work(old, new)
        self.rounds.append((old, new))
        self.say("taking turns")
        look_s, calls = 0.0, 1
        while not (old.has_ended or new.has_ended) and old.steps < self._last_step():
            if self.runner.elapsed_s >= look_s:
                if len(old.turns) >= FEWEST_PAIRS and self._has_seen_enough(old):
                    break
                look_s = self.runner.elapsed_s + LOOK_EVERY_S
            calls = self._calls_in_a_turn(old, new, calls)
            steps = max(old.steps, new.steps * self.ratio) + calls * old.steps_per_call
            steps = min(steps, self._next_edge(old))
            turns = [(old, steps), (new, steps / self.ratio)]
            for start, step in random.SystemRandom().sample(turns, 2):
                start.run_to(step)
        if old.has_ended or new.has_ended:  # The other may be at its last step, or have far to go.
            for start in (old, new):
                start.take_turn(2)
        # Whether the results are right matters more than which lines moved.
        recheck_s = self._recheck_s()
        if not recheck_s or self.runner.left_s > recheck_s + self._diagnoses_s():
            for start in (old, new):
                self._diagnose(start)
        return None

    def _run_one_after_the_other(self, old: Start) -> None:
        """Run the old version for a while, and then the new one over the same steps."""
        self.say(f"round {len(self.rounds) + 1} of whole starts")
        each_s = MOST_SHARE * self.budget_s / 2 / (ENOUGH_PAIRS["starts"] + 1) - old.startup_s
        began_s, calls = self.runner.elapsed_s, 1
        while not old.has_ended and old.steps < self._last_step():
            took_s, steps = (
                self.runner.elapsed_s - began_s,
                PAST_AN_EPOCH * (old.latest.epoch_steps or 0),
            )
            # Results are compared in the first round, so that goes into the second epoch if it can.
            can_reach = steps * old.latest.step_s < LEAST_SHARE / 2 * self.budget_s
            awaits_epoch = not self.rounds and can_reach and old.steps < steps
            if took_s > max(each_s, blocks.STARTED_S) and not awaits_epoch:
                break
            calls = self._calls_in_a_turn(old, old, calls)
            old.run_to(min(old.steps + calls * old.steps_per_call, self._next_edge(old)))
        self._diagnose(old)
        new = Start(self.runner, NEW)
        for turn in old.turns:
            new.run_to(turn.last_step / self.ratio)
        if old.has_ended:
            new.take_turn(2)
        self.rounds.append((old, new))
        self._diagnose(new)

    def _note_work(self, old: Start, new: Start) -> None:
        """Choose the unit. Steps with the same results are the same work, whatever is counted."""
        found, has_losses = results.agreement(old.ranks[0], new.ranks[0]), old.ranks[0].losses
        if found.results == "different":
            self._share = MOST_SHARE_BEFORE_RECHECKS if has_losses else MOST_SHARE
        if self.rounds or (has_losses and found.results != "different"):
            return
        before, after = (each.latest.per_step("samples") for each in (old, new))
        if before and after and abs(after / before - 1) > SAME_SIZE:
            self.unit, self.ratio = common_unit(old.latest.work, new.latest.work), after / before

    def _calls_in_a_turn(self, old: Start, new: Start, earlier_calls: int) -> int:
        """Return the old version's calls, for work that takes the slower of the two a turn."""
        calls_in_new = new.steps_per_call * self.ratio / old.steps_per_call if new is not old else 1
        # A job may end at any time, so its first turns are short, and give enough pairs even then.
        so_far_s = sum(each.took_s for start, _ in self.rounds for each in start.turns)
        turn_s = min(max(so_far_s / ENOUGH_PAIRS["turns"], SHORTEST_TURN_S), blocks.TURN_S)
        own, other = (turn_s / each.latest.call_s for each in (old, new))
        least = max(
            blocks.least_calls_in_a_turn(old.latest),
            calls_in_new * blocks.least_calls_in_a_turn(new.latest),
        )
        calls = min(own, other * calls_in_new, FASTEST_GROWTH * max(earlier_calls, 4))
        return math.ceil(max(calls, least))

    def _next_edge(self, old: Start) -> float:
        """Return a step where a turn must end: the first epoch's last, or the last to be timed."""
        edges = (old.latest.epoch_steps or 0, self._last_step())
        return min((each for each in edges if each > old.steps), default=math.inf)

    def _last_step(self) -> float:
        """Leave room for a diagnosis, in a job that has been seen to end."""
        steps = [
            (start.steps - DIAGNOSIS_CALLS * start.steps_per_call) * ratio
            for starts in self.rounds
            for start, ratio in zip(starts, (1, self.ratio), strict=True)
            if start.has_ended
        ]
        return math.inf if self.diagnoses else min(steps, default=math.inf)

    def _has_seen_enough(self, old: Start) -> bool:
        left_s, speed = self._turns_left_s(), self.speed
        if left_s <= 0 or not speed.steady_pairs:
            return left_s <= 0
        if len(self.rounds) > 1:
            is_past = old.steps > speed.first_steps and len(old.turns) >= ENOUGH_PAIRS["turns"]
            return is_past and self._is_settled(with_chance=False)
        to_next_epoch_s = ((old.latest.epoch_steps or math.inf) - old.steps) * sum(speed.steady_s())
        awaits_epoch = not speed.is_by_epoch and to_next_epoch_s < 0.8 * left_s
        is_early = self.runner.elapsed_s < LEAST_SHARE * self.budget_s
        # More turns cannot average out the luck of these two processes, but further starts can.
        return not (is_early or awaits_epoch) and self._is_settled(with_chance=False)

    def _is_settled(self, with_chance: bool = True) -> bool:
        speed = self.speed
        if len(speed.steady_pairs) < max(ENOUGH_PAIRS[speed.design], FEWEST_PAIRS):
            return False
        gain = speed.steady_gain(with_chance)
        least = math.hypot(proof.BETWEEN_PROCESSES, proof.UNSEEN_ERROR)
        size = abs(math.log(gain.speedup))
        clear = min(size / NARROW, WIDEST_IF_CLEAR)
        wanted = max(NARROW * least, NARROW_SHARE_OF_GAIN * size, clear)
        is_beyond_chance = with_chance and size > NARROW * gain.half_width
        return gain.half_width <= wanted or (is_beyond_chance and self._is_settled(False))

    def _diagnose(self, start: Start) -> None:
        """Profile a job after its last turn, since a profiler may leave it slower."""
        runner, side = self.runner, start.setup.flags["version"]
        if side in self.diagnoses or start.has_ended or not runner.turn_to(start.setup):
            return
        self.say(f"diagnosing the {side} version")
        job, block = runner.job, blocks.for_diagnosis(runner.left_s, "profiled", checks=False)
        assert job is not None
        if diagnosis := runner.go_on(start.setup, replace(block, takes_turns=True), may_end=True):
            examined = self.diagnoses[side] = job.examine(Baseline(start.setup), diagnosis)
            has_ended = job.is_over or any(each.has_ended for each, _ in self.rounds)
            if start.setup is NEW and not has_ended:
                self.run_steps = read_terms(runner, examined)[1].length.steps
        job.close()
