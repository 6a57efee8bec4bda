from whyidle.account.places import at
from whyidle.account.steps import in_steps
from whyidle.account.track import sum_by
from whyidle.model.cause import Cause
from whyidle.rules.common.input_work import slowest_loader
from whyidle.rules.common.rule import Claim, DeviceContext, Rule
from whyidle.rules.common.stalls import with_slower_steps

FIX = "persistent_workers=true"
CAVEAT = "Changes that the loop makes to the dataset will then no longer reach the workers."


def check(context: DeviceContext) -> Claim | None:
    run, steady, loader = context.run, context.account.steady, slowest_loader(context)
    if run is None or steady is None or loader is None:
        return None
    restarts = run.restarts.take(in_steps(run.steps, steady, run.restarts.end_ns))
    steps = run.steps.take(steady)
    if not len(restarts) or not steps.input_ns.sum():
        return None
    # Even workers that stay must build an epoch's first batch while the loop waits.
    lost_ns = int(restarts.own_ns.sum()) - len(restarts) * (run.worker_batch_ns or 0)
    share = context.share(Cause.INPUT) * min(lost_ns / int(steps.input_ns.sum()), 1)
    if not context.loses_real_time(share):
        return None
    built, each_ms = context.setting(loader.built_at), lost_ns / len(restarts) / 1e6
    starting = run.worker_samples.take(run.worker_samples.timed == 0)
    where = context.where(dict(sum_by(restarts.stack, restarts.own_ns)))[:1] + built
    in_workers = context.where(dict(sum_by(starting.stack, starting.weight_ns)))
    named = {(place.file, place.line) for place in where}
    where += [place for place in in_workers[:1] if (place.file, place.line) not in named]
    return Claim(
        f"The loader starts new workers every epoch, which takes {each_ms:,.0f} ms each time.",
        [f"Try {context.phrase(FIX, 'persistent_workers=True' + at(built))}. {CAVEAT}"],
        where,
        {"restarts": len(restarts), "restart_ms": round(each_ms, 1), "workers": loader.workers},
        {Cause.INPUT: share},
        curable_share=with_slower_steps(context, restarts.end_ns, lost_ns),
        fixes=[FIX],
    )


RULE = Rule(
    "worker-restart",
    "waiting for loader workers to start",
    problem="The loader's workers are ended and started again for every epoch.",
    evidence="Time to start the workers, get their first batch and end them, less the time that "
    "any one batch takes. It needs a live run.",
    remedy=f"`persistent_workers=True`. {CAVEAT}",
    check=check,
)
