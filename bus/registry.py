"""Every projection and rule. Raise a group's version when its views change shape, and stores upgrade."""

from acmi_bus.bus.coordination import answers, group_mail, handoffs, presence, projects, window_names
from acmi_bus.bus.coordination.claims import fences, holdings, lapses
from acmi_bus.bus.coordination.work import news, projection, status_rule, work
from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.projection import FANOUT, VIEWS, Group
from acmi_bus.bus.core.registry import Registry
from acmi_bus.bus.custody.forgetting.projection import forgotten_members, with_outlines
from acmi_bus.bus.legacy import adoption, layout
from acmi_bus.bus.mail import fanout, lanes, subscriptions
from acmi_bus.bus.memory import briefing, credit
from acmi_bus.bus.memory import projections as memory
from acmi_bus.bus.overview import changes, measures, sessions
from acmi_bus.bus.state import (
    bridged_posts,
    chains,
    directory,
    document_writes,
    entities,
    keyspace,
    timelines,
)

_VIEWS = [
    keyspace.deletions,
    document_writes.documents,
    timelines.timelines,
    adoption.adopted_members,
    entities.listings,
    chains.chains,
    directory.known_agents,
    sessions.spawns,
    subscriptions.subscriptions,
    work.work_sessions,
    measures.counts,
    holdings.holdings,
    projection.items,
    handoffs.handoffs,
    presence.presence,
    projects.projects,
    window_names.window_names,
    changes.changes,
    memory.memories,
    memory.deletions,
    forgotten_members,
]
_OF_CONTENT = [timelines.timelines, adoption.adopted_members, sessions.spawns]  # they get no forgotten event


async def _upgrade(engine: Engine) -> None:
    from acmi_bus.bus.custody import reconciliation  # few processes ever need it

    await reconciliation.upgrade(engine)


REGISTRY = Registry(
    groups=[
        Group(VIEWS, version=3, projections=with_outlines(_VIEWS, but=_OF_CONTENT)),
        Group(FANOUT, version=4, projections=with_outlines([fanout.fanout])),
    ],
    rules=[
        adoption.Adoption,
        bridged_posts.BridgedPosts,
        lanes.Lanes,
        fences.Fences,
        lapses.Lapses,
        presence.Presence,
        status_rule.StatusRule,
        news.WorkNews,
        briefing.Citations,
        credit.Credit,
        handoffs.Requests,
        answers.Answers,
        answers.Replies,
        group_mail.GroupAddresses,
    ],
    store_check=layout.LayoutCheck,
    upgrade=_upgrade,
)
