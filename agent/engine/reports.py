"""Pure: an assessment as the document that `plan`, `apply`, `status` and `reset` print."""

from collections.abc import Iterator, Sequence

from agent.engine.assessment import Assessment
from agent.model.layout import Layout
from agent.model.problems import Problem, error, warning
from agent.model.report import DaemonReport, GpuReport, Profiles, Report, ShareReport, State, StepReport
from agent.model.steps import Step
from agent.model.value import replace
from agent.planning import differences, survey


def foresee(seen: Assessment) -> Report:
    """For `plan`: the shares are those that would be in force."""
    report = describe(seen)
    if not seen.goal:
        return report
    lost = [gpu.card.uuid for gpu in seen.facts.gpus if gpu.trouble == "lost"]
    return replace(
        report, resources=seen.goal.layout.resources(lost), gpus=_gpus(seen, seen.goal.layout, lost)
    )


def describe(seen: Assessment) -> Report:
    """For `status`."""
    before = seen.kept and seen.kept.profile
    after = seen.wanted and seen.wanted.profile
    changes = differences(before.content, after.content) if before and after else ()
    return replace(_report(seen, _state(seen), seen.plan.steps, ()), differences=changes)


def recount(seen: Assessment, taken: Sequence[Step], problems: Sequence[Problem]) -> Report:
    """For `apply` and `reset`, from the look that ended the pass."""
    state = _state(seen)
    if state in (State.DEGRADED, State.PENDING) and seen.plan.steps:
        state = State.DEGRADED if seen.enforced else State.FAILED
    return replace(_report(seen, state, taken, problems), changed=bool(taken))


def _state(seen: Assessment) -> State:
    facts = seen.facts
    if not facts.gpus and not facts.driver_problem:
        return State.NO_GPU
    nothing_to_keep = not seen.wanted and not (seen.kept and seen.kept.profile)
    if nothing_to_keep or seen.plan.failures or all(gpu.trouble for gpu in facts.gpus):
        return State.FAILED
    if seen.plan.blockers or seen.leftovers:
        return State.BLOCKED
    if not seen.wanted or any(gpu.trouble for gpu in facts.gpus):
        return State.DEGRADED
    return State.PENDING if seen.plan.steps else State.CONVERGED


def _report(seen: Assessment, state: State, steps: Sequence[Step], problems: Sequence[Problem]) -> Report:
    facts, request = seen.facts, seen.wish.request
    kept = seen.kept.profile if seen.kept and (seen.enforced or state is not State.FAILED) else None
    layout = seen.in_force
    not_in_force = [gpu.card.uuid for gpu in facts.gpus if gpu.card.uuid not in seen.upkeep.intact]
    return Report(
        state=state,
        ready=seen.enforced,
        simulated=facts.simulated,
        profile=Profiles(
            request.name,
            kept.name if kept else None,
            kept.digest if kept else None,
            request.profile.digest if request.profile else None,
        ),
        steps=tuple(StepReport(s.kind, s.gpus, s.target, s.before, s.after, s.disruptive) for s in steps),
        resources=layout.resources(not_in_force),
        gpus=_gpus(seen, layout, not_in_force),
        daemons=tuple(
            DaemonReport(
                daemon.pipe_dir,
                daemon.process.pid,
                facts.gpus_of(daemon),
                sum(len(server.clients or ()) for server in daemon.servers),
            )
            for daemon in filter(facts.is_ours, facts.daemons)
        ),
        problems=tuple(sorted(dict.fromkeys([*_problems(seen), *problems]), key=lambda p: p.severity)),
    )


def _problems(seen: Assessment) -> Iterator[Problem]:
    facts, goal = seen.facts, seen.goal
    if facts.driver_problem:
        yield facts.driver_problem
    yield from (*seen.problems, *seen.plan.failures, *seen.plan.blockers, *seen.leftovers)
    if not goal:
        return
    if goal.layout.daemons and facts.mps_problem and seen.wanted is goal and not seen.is_change:
        yield facts.mps_problem
    for gpu in facts.gpus:
        if gpu.trouble:
            fix = "see `dmesg`; if it is gone for good, `agent reset` and apply again"
            yield error(f"gpu-{gpu.trouble}", f"GPU {gpu.card.index} is {gpu.trouble}: {gpu.reason}", fix)
    if not seen.wanted and goal.profile:
        yield warning("on-last-good", f'the node keeps its last-good profile, "{goal.profile.name}"')
    yield from (*goal.warnings, *seen.plan.warnings)
    if facts.holders_problem:
        yield replace(facts.holders_problem, severity="warning")


def _gpus(seen: Assessment, layout: Layout, without: Sequence[str]) -> tuple[GpuReport, ...]:
    usage = survey(seen.facts, seen.wish.policy.ignore_process)
    shares = {gpu.card.uuid: gpu.shares for gpu in layout.gpus if gpu.card.uuid not in without}
    return tuple(
        GpuReport(
            gpu.card.index,
            gpu.card.uuid,
            gpu.card.name,
            gpu.card.memory_mib,
            gpu.compute_mode,
            gpu.trouble,
            tuple(
                ShareReport(s.resource, s.strategy, s.replicas, s.memory_mib, s.thread_percent)
                for s in shares.get(gpu.card.uuid, ())
            ),
            len(usage[gpu.card.uuid].clients),
            tuple(dict.fromkeys("/".join(each.pod) for each in usage[gpu.card.uuid].holders if each.pod)),
            usage[gpu.card.uuid].users,
        )
        for gpu in seen.facts.gpus
    )
