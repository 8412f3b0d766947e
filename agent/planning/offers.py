"""The steps that tell the world about a layout: the marker, and the plugin."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from agent.model.facts import Facts, Holder, MarkedDaemon, Marker
from agent.model.layout import Layout
from agent.model.settings import Plugin
from agent.model.steps import ClosingStep, PublishConfig, RemoveFiles, RestoreConfig, SwapDevices, WriteMarker
from agent.model.value import digest
from agent.planning.words import offer_text


def marker_for(layout: Layout, facts: Facts) -> Marker:
    """The marker that would be true once every change to the GPUs has been made."""
    old = facts.marker
    stands = old and (old.boot_id, old.layout) == (facts.boot_id, layout)
    # A failed read neither takes back what the marker says of a GPU, nor adds to it.
    withheld = tuple(
        gpu.card.uuid
        for gpu in facts.gpus
        if gpu.trouble == "lost"
        or (gpu.trouble and not (old and stands and gpu.card.uuid not in old.withheld))
    )
    daemons = tuple(
        MarkedDaemon(spec.pipe_dir, daemon.process.pid, daemon.process.started, facts.gpus_of(daemon))
        for spec in layout.daemons
        if (daemon := facts.daemon_in(spec.pipe_dir)) and set(spec.gpus) - set(withheld)
    )
    return Marker(facts.boot_id, layout, daemons, withheld, facts.simulated)


def delisted(layout: Layout, in_force: Layout, facts: Facts) -> list[Holder]:
    """The holders of IDs that the layout would stop listing under their resource name."""
    held = [holder for holder in facts.holders if layout.gpus or "::" in holder.id]
    if not held:
        return []
    kept = _listed(layout, held)
    listed = _listed(in_force, held) if in_force.gpus or not layout.gpus else None
    return [
        h for h in held if (h.resource, h.id) not in kept and (listed is None or (h.resource, h.id) in listed)
    ]


def _listed(layout: Layout, holders: list[Holder]) -> set[tuple[str, str]]:
    held = defaultdict(list)
    if layout.placement.plugin is Plugin.BUILTIN:
        for holder in holders:
            held[holder.resource, holder.device].append(holder.id)
    return {(s.resource, id_) for _, s in layout.shares() for id_ in s.ids(held[s.resource, s.device])}


def closing_steps(
    layout: Layout, in_force: Layout, facts: Facts, withdrawn: bool, gpus: Collection[str]
) -> Iterator[ClosingStep]:
    """`gpus` are those whose shares change; `withdrawn` says that the marker will be gone by then."""
    record, placement = facts.record, layout.placement
    everything = tuple(gpu.card.uuid for gpu in layout.gpus if gpu.card.identified)
    if layout.gpus and ((marker := marker_for(layout, facts)) != facts.marker or withdrawn):
        before = "stale" if facts.marked and not withdrawn else "absent"
        yield WriteMarker(
            gpus=everything, target=str(placement.marker), before=before, after="ready", marker=marker
        )

    if not layout.gpus and (record.made or record.mounted):
        yield RemoveFiles(gpus=(), target="the daemons' directories", before="present", after="removed")

    path = placement.plugin_config if layout.gpus and placement.plugin is Plugin.STOCK else None
    if record.published and record.published.path != path:
        yield RestoreConfig(
            gpus=tuple(gpus),
            target=record.published.path,
            before=offer_text(in_force),
            after="as it was found",
        )
    before = offer_text(in_force) if in_force.gpus else "as found"
    if path and layout.plugin_config:
        wanted = digest(layout.plugin_config)
        loaded = record.published and record.published.path == path and record.published.loaded
        if (facts.published, loaded) != (wanted, wanted):
            if in_force.plugin_config == layout.plugin_config:
                before = (
                    "not reloaded" if facts.published == wanted else "edited" if facts.published else "absent"
                )
            after = offer_text(layout)
            yield PublishConfig(
                gpus=everything,
                target=path,
                before=before,
                after=after,
                path=path,
                config=layout.plugin_config,
            )
    if layout.gpus and placement.plugin is Plugin.BUILTIN and record.offered != layout.digest:
        yield SwapDevices(
            gpus=tuple(gpus),
            target="built-in plugin",
            before=before,
            after=offer_text(layout),
            digest=layout.digest,
        )
