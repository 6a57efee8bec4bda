from whyidle.account.sampled import FEWEST_CLOSE_SAMPLES, fairest
from whyidle.account.steps import in_steps
from whyidle.account.track import Track, sum_by
from whyidle.model.cause import Cause
from whyidle.model.stacks import Stacks
from whyidle.readers.known_code import calls_module
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

VECTORISE = "Run several environments at once, so that each call of the policy acts in all of them"
IN_PARALLEL = "Step the environments in parallel processes, or make this line cheaper"
LIBRARY_WAYS = {
    "stable_baselines3": (
        "make_vec_env(env_id, n_envs=8), with an eighth of n_steps",
        "make_vec_env(env_id, n_envs=8, vec_env_cls=SubprocVecEnv), with an eighth of n_steps",
    ),
    "gymnasium": ("gymnasium.make_vec(env_id, 8)", 'gymnasium.make_vec(env_id, 8, "async")'),
}
LARGEST_SMALL_BATCH = 64


def _call_in_loop(stacks: Stacks, stack: int) -> int:
    """Return the node of the line in the collecting loop that leads to this call of a module."""
    frames = ((node, stacks.leaf(node)) for node in stacks.nodes(stack))
    return next((node for node, each in frames if each.loop_over), stack)


def _acts(stacks: Stacks, stack: int, calls_of_policy: set[int]) -> bool:
    frames = stacks.walk(stack)
    if any(calls_module(each) or "/torch/distributions/" in each.file for each in frames):
        return True
    return not calls_of_policy.isdisjoint(stacks.nodes(stack))


def check(context: DeviceContext) -> Claim | None:
    share, run, steady = context.share(Cause.ROLLOUT), context.run, context.account.steady
    if run is None or steady is None or not run.rollouts or not context.loses_real_time(share):
        return None
    stacks = context.recording.stacks
    turns = run.rollouts.take(in_steps(run.steps, steady, run.rollouts.end_ns))
    spans = run.spans.take(
        (run.spans.cause == Cause.ROLLOUT) & in_steps(run.steps, steady, run.spans.end_ns)
    )
    calls, whole_ns = int(turns.calls.sum()), int(spans.own_ns.sum())
    inside = Track.covering(spans.start_ns, spans.end_ns).at(run.samples.at_ns) == 1
    samples = run.samples.take(fairest(run.samples, inside))
    sampled = sum_by(samples.stack, samples.weight_ns)
    calls_of_policy = {_call_in_loop(stacks, each) for each in spans.stack.tolist()}
    between = {n: float(ns) for n, ns in sampled.items() if not _acts(stacks, n, calls_of_policy)}
    # The hook times the modules alone, and a policy also builds distributions and draws from them.
    policy = min(int(turns.policy_ns.sum()) / whole_ns, 1)
    split = f"The policy takes at least {policy:.0%} of that time."
    shares = {}
    if len(samples) >= FEWEST_CLOSE_SAMPLES:
        policy = max(policy, 1 - sum(between.values()) / sum(sampled.values()))
        split = (
            f"The policy takes {policy:.0%} of that time, and the environment and its bookkeeping "
            f"{1 - policy:.0%}."
        )
        shares = {"policy_share": round(policy, 3), "environment_share": round(1 - policy, 3)}
    in_policy = context.where(context.lines(Cause.ROLLOUT))
    is_policy = policy > 0.5 or not between
    where = in_policy[:1] if is_policy else context.where(between)
    where += [n for n in in_policy if n.role == "caller" and n not in where]

    files = {frame.file for stack in sampled for frame in stacks.walk(stack)}
    ways = (way for name, way in LIBRARY_WAYS.items() if any(f"/{name}/" in n for n in files))
    # Starting processes pays only where a step of the environment is slow.
    is_slow = not is_policy and (1 - policy) * whole_ns / int(turns.frames.sum()) > 500_000
    way = next(ways, ("", ""))[is_slow]
    environments = round(int(turns.frames.sum()) / calls)
    if not is_slow:
        way = context.phrase(f"environments={max(8, 4 * environments)}", way)
    advice = [(IN_PARALLEL if is_slow else VECTORISE) + (f": {way}." if way else ".")]
    advice[0] += " More environments change learning, so check the return."
    if context.account.on_gpu and policy > 0.3 and environments <= LARGEST_SMALL_BATCH:
        advice.append("If the policy is small, let it act on the CPU: each call waits for the GPU.")
    return Claim(
        f"Updates wait while experience is collected: {calls / len(turns):,.0f} calls of the "
        f"policy a rollout, for {environments} environment{'s' * (environments != 1)}. {split}",
        advice,
        where,
        {"environments": environments, "calls_per_turn": round(calls / len(turns), 1), **shares},
        {Cause.ROLLOUT: share},
    )


RULE = Rule(
    "rollout-stall",
    "collecting experience",
    problem="In reinforcement learning, updates wait while the policy acts in its environment.",
    evidence="Three or more small calls of the model without gradients between two updates, whose "
    "inputs are new each time and are then trained on. It needs a live PyTorch job.",
    remedy="Several environments at once, in parallel if they are slow; a cheaper simulator; or "
    "acting on the CPU, if the policy is small.",
    check=check,
)
