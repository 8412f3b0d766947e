"""Pure: what a request means for a node as it was last seen, and which goal the node should make for.

The requested profile comes first. Failing that the goal is last-good, and with no last-good it is the node as
it was found.
"""

from dataclasses import dataclass
from functools import cached_property

from agent.model.facts import Facts
from agent.model.layout import Layout
from agent.model.problems import Problem, UnfitError, errors
from agent.model.profile import Profile, Request
from agent.model.settings import OnBusy, Placement, Plugin, Settings
from agent.model.steps import PublishConfig, RestoreConfig, SwapDevices
from agent.model.value import Value, replace
from agent.planning import Plan, Policy, forgotten, lay_out, plan
from agent.plugin import flag_problems
from agent.profiles import restore


class Goal(Value, frozen=True):
    profile: Profile | None
    """None for the node as it was found."""
    layout: Layout
    warnings: tuple[Problem, ...] = ()


class Wish(Value, frozen=True):
    """All that is asked of a pass."""

    request: Request
    placement: Placement
    policy: Policy = Policy()
    reset: bool = False

    @classmethod
    def of(cls, request: Request, settings: Settings) -> "Wish":
        policy = Policy(settings.on_busy is OnBusy.FORCE, settings.ignore_process)
        return cls(request, settings.placement, policy)

    def gentle(self) -> "Wish":
        return replace(self, policy=replace(self.policy, force=False))

    def given_up(self, *problems: Problem) -> "Wish":
        request = Request(self.request.name, None, tuple(dict.fromkeys(self.request.problems + problems)))
        return replace(self, request=request, reset=False)


@dataclass(frozen=True)
class Assessment:
    wish: Wish
    facts: Facts
    wanted: Goal | None
    """None if the request cannot be met."""
    kept: Goal | None
    """Last-good, or the node as found. None if last-good no longer fits the node."""
    problems: tuple[Problem, ...]

    @property
    def goal(self) -> Goal | None:
        return self.wanted or self.kept

    @property
    def in_force(self) -> Layout:
        return self.kept.layout if self.kept else Layout(self.wish.placement)

    @property
    def is_change(self) -> bool:
        return self.wanted is not None and self.wanted.layout != self.in_force

    @property
    def decided(self) -> Wish:
        """The wish to assess again under last-good's options, where what refused it may not show."""
        return self.wish if self.wanted else self.wish.given_up(*errors(self.problems))

    @cached_property
    def plan(self) -> Plan:
        """The way to `goal`."""
        return plan(self.goal.layout, self.in_force, self.facts, self.wish.policy) if self.goal else Plan()

    @cached_property
    def upkeep(self) -> Plan:
        """The way to `kept`, which tells how much of that is in force."""
        if not self.kept:
            return Plan()
        if not self.is_change and not self.wish.policy.force:
            return self.plan
        return plan(self.kept.layout, self.in_force, self.facts, self.wish.gentle().policy)

    @property
    def leftovers(self) -> tuple[Problem, ...]:
        """What a reset cannot undo, since the state that claimed it is gone."""
        return tuple(forgotten(self.facts)) if self.wish.reset else ()

    @property
    def enforced(self) -> bool:
        """Whether last-good's modes, limits and marker are in place. The plugin may still lag."""
        offers = (PublishConfig, RestoreConfig, SwapDevices)
        settled = all(isinstance(step, offers) for step in self.upkeep.steps)
        return bool(self.kept and self.kept.profile and self.facts.marked and settled and self.upkeep.intact)


def assess(wish: Wish, facts: Facts) -> Assessment:
    seen = _assess(wish, facts)
    offers_all = seen.in_force.placement.plugin is Plugin.STOCK  # That plugin cannot leave one GPU out.
    force = seen.wish.policy.force
    if wish.reset or force or offers_all or not (seen.upkeep.latecomers and seen.upkeep.awaited):
        return seen
    # A GPU that cannot join in yet stays out, so that its return costs the others nothing.
    reason = "it is back, and can be shared once the GPUs that this disturbs are idle"
    late = seen.upkeep.latecomers
    gpus = (
        replace(gpu, trouble="lost", reason=reason) if gpu.card.uuid in late else gpu for gpu in facts.gpus
    )
    return _assess(wish, replace(facts, gpus=tuple(gpus)))


def _assess(wish: Wish, facts: Facts) -> Assessment:
    problems = list(wish.request.problems)
    if not facts.gpus or (facts.driver_problem and not wish.reset):
        return Assessment(wish, facts, None, None, tuple(problems))
    kept: Goal | None = Goal(None, Layout(wish.placement))
    if last_good := facts.record.last_good:
        kept = _fit(restore(last_good.name, last_good.content), last_good.placement, facts, problems)
    wanted = Goal(None, Layout(wish.placement)) if wish.reset else None
    if (profile := wish.request.profile) and not all(gpu.trouble for gpu in facts.gpus):
        wanted = _fit(profile, wish.placement, facts, problems)
    if wanted and profile and not (kept and kept.layout == wanted.layout):
        obstacles = [replace(problem, profile=profile.name) for problem in _preflight(wanted.layout, facts)]
        problems += obstacles
        wanted = None if obstacles else wanted
    # Consent to end work is for what was asked for, and does not pass to last-good.
    wish = wish if wanted else wish.gentle()
    return Assessment(wish, facts, wanted, kept, tuple(dict.fromkeys(problems)))


def _fit(profile: Profile, placement: Placement, facts: Facts, problems: list[Problem]) -> Goal | None:
    try:
        layout, warnings = lay_out(profile, [gpu.card for gpu in facts.gpus], placement, facts.driver_version)
    except UnfitError as unfit:
        problems.append(replace(unfit.problem, profile=profile.name))
        return None
    flags = flag_problems(layout.plugin_config or {}) if placement.plugin is Plugin.BUILTIN else ()
    problems += (replace(problem, profile=profile.name) for problem in errors(flags))
    return None if errors(flags) else Goal(profile, layout, warnings + flags)


def _preflight(layout: Layout, facts: Facts) -> list[Problem]:
    """What would make a change fail halfway."""
    problems = [facts.mps_problem] if layout.daemons and facts.mps_problem else []
    if layout.placement.plugin is Plugin.STOCK and facts.config_problem:
        problems.append(facts.config_problem)
    if facts.record.mps_root not in (None, layout.placement.mps_root):
        message = f"this node's --mps-root is {facts.record.mps_root}, where pods and jobs look for it"
        problems.append(Problem("error", "mps-root-changed", message, "run `agent reset` before moving it"))
    return problems
