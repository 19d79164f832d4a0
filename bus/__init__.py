"""The acmi-bus SDK: every name that a program needs, and every type that a method returns."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from acmi_bus.bus.client import Bus
from acmi_bus.bus.coordination.claims.results import Candidate, Claim, Released
from acmi_bus.bus.coordination.runs.attempts import Ended, Ending
from acmi_bus.bus.coordination.runs.mail import TakenMail
from acmi_bus.bus.coordination.sweeping import Swept
from acmi_bus.bus.coordination.window_names import Seat
from acmi_bus.bus.coordination.windows import Window
from acmi_bus.bus.coordination.work.board import Board
from acmi_bus.bus.coordination.work.graph import WorkGraph
from acmi_bus.bus.coordination.work.work import Planned, WorkItem
from acmi_bus.bus.core import Entry, WriteOptions, telemetry
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.lease import renewing
from acmi_bus.bus.core.listener import Watch
from acmi_bus.bus.core.outages import outlast_outages
from acmi_bus.bus.mail.inbox import Inbox, Mail, Message, Order
from acmi_bus.bus.mail.subscriptions import Membership
from acmi_bus.bus.memory.adapting import Suppressed
from acmi_bus.bus.memory.deleting import Forgotten
from acmi_bus.bus.memory.files import Checkout, files_named_in
from acmi_bus.bus.memory.graph import MemoryThread, Unlinked
from acmi_bus.bus.memory.results import ImportReport, MarkdownReport, MemoryStats, Recollection, Reminders
from acmi_bus.bus.overview.fleet import FleetSection, Overview
from acmi_bus.bus.overview.history import FieldChange, Slot
from acmi_bus.bus.overview.log_reader import LogSlice
from acmi_bus.bus.overview.measures import Activity, Card, ThreadRow
from acmi_bus.bus.overview.search import Found
from acmi_bus.bus.overview.sessions import Briefing
from acmi_bus.bus.redis.backups import Backup
from acmi_bus.bus.redis.embedded import EmbeddedServer, Restored
from acmi_bus.bus.redis.settings import Settings
from acmi_bus.bus.state.chains import Chain, ChainTotals
from acmi_bus.bus.state.document_writes import Mode
from acmi_bus.bus.state.documents import Profiles, Signals, Versioned, Written
from acmi_bus.bus.state.keyspace import Deleted, Stored
from acmi_bus.bus.state.posts import StoredPost, event_of
from acmi_bus.bus.state.timelines import Merged, Posted
from acmi_bus.schemas.coordination import (
    AgentRow,
    BoardRow,
    ChangeRow,
    CitingMemory,
    ClaimRow,
    DependencyResult,
    EditRow,
    FleetCounts,
    LastWords,
    NextItem,
    PastState,
    PeerRow,
    PostNotes,
    Remark,
    RequestRow,
    WorkRow,
    WorkState,
)
from acmi_bus.schemas.errors import (
    BusError,
    Conflict,
    Fenced,
    Forbidden,
    Internal,
    InvalidArgument,
    NotFound,
    Protected,
    StoreFull,
    TooLarge,
    Unavailable,
    UpgradeRequired,
)
from acmi_bus.schemas.memory import (
    Edge,
    Feedback,
    Memory,
    RecalledMemory,
    Relationship,
    SimilarMemory,
    WrittenMemory,
)
from acmi_bus.schemas.paging import Page
from acmi_bus.schemas.people import Digest, DigestCounts, DigestRow, ProjectDigest
from acmi_bus.schemas.search import Hit, HitType
from acmi_bus.schemas.views import (
    ChainEvent,
    EntityView,
    GroupStatus,
    InboxEvent,
    MergedEvent,
    Pulse,
    Room,
    RoomLimit,
    RoomPart,
    Spawn,
    Status,
    Subscription,
    TimelineEvent,
    Upkeep,
)

if TYPE_CHECKING:
    from acmi_bus.bus.lazy_exports import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__":
            return _public_names()
        if name[0] != "_" and name in (exports := _lazy_exports()):
            return exports[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted(globals() | _lazy_exports())

    def _public_names():
        """Without the submodules, or `import *` would replace its user's `redis`."""
        helpers = ("import_module", "ModuleType", "TYPE_CHECKING")
        names = [
            name for name, value in (globals() | _lazy_exports()).items() if type(value) is not ModuleType
        ]
        return [name for name in names if name[0] != "_" and name not in helpers]

    def _lazy_exports():
        return vars(import_module("acmi_bus.bus.lazy_exports"))
