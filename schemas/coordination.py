"""Events and views of claims, handoffs, presence and history. Times are epoch milliseconds."""

from typing import Any, ClassVar, Literal, NotRequired, TypedDict

from acmi_bus.schemas import limits
from acmi_bus.schemas.events import Event

CLAIM_SECONDS = 900
LONGEST_CLAIM_SECONDS = 30 * 86_400
BRIEFED_ROWS = 25
DEPENDENCIES = 1_000
ALIVE_MS = 15 * 60_000
DUE_MS = 24 * 3_600_000
STALLED_AFTER = "48h"
PATHS_PER_CLAIM = 100
ATTEMPTS = 3
BACKOFF_MS = (5_000, 20_000)  # after the first failure, and after the second
WINDOW_LEASE_S = 115
WINDOW_KEEP_S = 75  # how often a window extends that
EDIT_OVERLAP = "edit-overlap"  # the kind of the notice that another window edits the same file

Outcome = Literal["failed", "given_back"]
# In the board's order. waiting: for a time. blocked: by a dependency. held: by its status, such as review.
WorkState = Literal["failed", "claimed", "ready", "waiting", "blocked", "held", "done", "cancelled"]


class ClaimEvent(Event):
    resource: str
    project: str | None = None
    holder: str


class ClaimAcquired(ClaimEvent, type="claim.acquired"):
    """An agent was granted a resource. The event's position and stamp are the claim's fence."""

    is_awaited: ClassVar[bool] = False  # those who wait are woken by a claim's end

    ttl_ms: int
    work: str | None = None  # of a path: the item with whose claim it is renewed, and ends
    job: str | None = None  # the runner, or the command that a runner started, which took it


class ClaimRenewed(ClaimEvent, type="claim.renewed"):
    """A claim now lasts for `ttl_ms` from this event."""

    fence: str
    ttl_ms: int


class Renewal(TypedDict):
    resource: str
    project: NotRequired[str]
    fence: str
    ttl_ms: int


class ClaimsRenewed(Event, type="claims.renewed"):
    """Several claims of one holder were renewed together."""

    max_bytes: ClassVar[int] = limits.BATCH_BYTES

    holder: str
    claims: list[Renewal]


class ClaimReleased(ClaimEvent, type="claim.released"):
    """A claim was given up, taken over, or ended because its work item is finished."""

    outcome: Outcome | None = None  # of a work item that is not finished
    by: str | None = None  # the person who freed it


class ClaimLapsed(ClaimEvent, type="claim.lapsed"):
    """A claim was found past its expiry. It has counted for nothing since then."""

    outcome: Literal["lapsed"] | None = None  # of a work item: it counts as an attempt


class DependenciesSet(Event, type="work.dependencies_set"):
    """A work item now waits for these items, and no others."""

    id: str
    depends_on: list[str]


class WorkFellDue(Event, type="work.fell_due"):
    """These items have waited out their time."""

    ids: list[str]


class WorkAnnounced(Event, type="work.announced"):
    """Those concerned were told of these changes, each as its time, its kind and its item."""

    news: list[str]


class WorkEscalated(Event, type="work.escalated"):
    """The fleet was told that an item has stalled."""

    id: str


class RequestAnswered(Event, type="request.answered"):
    """An answer was posted, under these digests of correlation ids. It stands even if the post is deleted."""

    topics: list[str]
    requests: list[int] | None = None  # their positions, if it is not for all that are under those ids
    accepted_by: str | None = None  # if it only accepts them; they then stay open


class RequestEscalated(Event, type="request.escalated"):
    """The fleet was told that the handoff or request for a human at this position is overdue."""

    request: int


FORMER_IDENTITIES = 8  # how many of its remotes and folders a repository remembers


class ProjectNamed(Event, type="project.named"):
    """The repository with this `identity`, a digest of its remote or its folder, is this project."""

    identity: str
    project: str


class WindowOpened(Event, type="window.opened"):
    """A window took this name, and the mail that waited for its `group` up to position `collected`."""

    agent: str
    group: str
    project: str | None = None
    collected: int


class ClaimRow(TypedDict):
    """A live claim. Only its holder is ever told the fence."""

    resource: str
    project: NotRequired[str]
    work_id: NotRequired[str]  # of a path: the item with whose claim it ends
    holder: str
    acquired_at: int
    expires_at: int


class RequestRow(TypedDict):
    """An open handoff or request for a human. A long summary is cut, and ends with an ellipsis."""

    correlationId: str
    kind: str
    source: str
    to: list[str]
    summary: str
    project: NotRequired[str]
    source_key: str
    position: int
    ts: int | float
    due: int
    choices: NotRequired[list[str]]
    unverified: NotRequired[bool]
    accepted_by: NotRequired[str]
    overdue: bool
    escalated: bool


class PostNotes(TypedDict, total=False):
    """What a post's writer should know. `open_requests` is for an answer that matched none of them."""

    open_requests: list[RequestRow]
    still_open: list[RequestRow]  # questions that it replies to, or shares an id with, and did not close
    absent: list[str]  # recipients that are not there now; the mail waits for them


class Remark(TypedDict):
    source: str
    kind: str
    summary: str


class DependencyResult(TypedDict):
    """Its `result` signal, or else the last post on it."""

    work_id: str
    title: NotRequired[str]
    result: NotRequired[Any]


class CitingMemory(TypedDict):
    id: str
    content: str


class NextItem(TypedDict):
    """The work item that a claim from the queue is for."""

    work_id: str
    profile: Any
    signals: Any
    depends_on: list[str]
    results: NotRequired[list[DependencyResult]]
    failed_attempts: NotRequired[int]
    earlier: NotRequired[list[Remark]]  # the latest posts on it, oldest first
    memories: NotRequired[list[CitingMemory]]


class BoardRow(TypedDict):
    """`status` is what was written, and `state` what follows from that, its claim and its dependencies."""

    work_id: str
    title: NotRequired[str]
    state: WorkState
    status: str
    priority: int
    holder: NotRequired[str]
    owner: NotRequired[str]
    project: NotRequired[str]
    waits_for: NotRequired[dict[str, str]]  # up to 20 dependencies, each with its state, or "missing"
    not_before: NotRequired[int]
    failed_attempts: NotRequired[int]


class WorkRow(TypedDict):
    """An unfinished work item. `blocked_by` holds the first 20 dependencies that are not done."""

    work_id: str
    title: NotRequired[str]
    status: str
    owner: NotRequired[str]
    project: NotRequired[str]
    blocked_by: NotRequired[list[str]]
    last_activity: int
    escalated: bool


class AgentRow(TypedDict):
    """Only a window has a `group`. It is alive while it is open."""

    agent_id: str
    last_seen: int
    alive: bool
    group: NotRequired[str]
    project: NotRequired[str]


class PeerRow(TypedDict):
    """Another live agent: what it holds, what its signals say, and the files that it edited last."""

    agent_id: str
    claims: NotRequired[list[str]]
    focus: NotRequired[str]
    editing: NotRequired[list[str]]


class EditRow(TypedDict):
    """Another open window's recent edit of a file."""

    path: str
    agent_id: str
    edited_at: int


class LastWords(TypedDict):
    """What the host had of a session that left no rollup. No agent wrote it as one."""

    automatic: bool
    at: int
    summary: NotRequired[str]
    last_message: NotRequired[str]


class FleetCounts(TypedDict):
    """Totals, however few rows were asked for."""

    agents_alive: int
    claims: int
    handoffs: int
    overdue_handoffs: int
    needs_human: int
    stalled_work: int


class ChangeRow(TypedDict):
    """One change to an entity: `type` names the event, and the other fields are that event's."""

    position: int
    at: int
    author: str | None
    type: str
    slot: NotRequired[str]
    value: NotRequired[Any]
    mode: NotRequired[str]
    unset: NotRequired[list[str]]
    event: NotRequired[dict[str, Any]]
    was: NotRequired[str]  # of the type `forgotten`: the event's own type


class PastState(TypedDict):
    """An entity's documents at some time or position. Only an agent has a rollup."""

    profile: Any
    signals: Any
    rollup: NotRequired[Any]
