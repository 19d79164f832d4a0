"""The views of memory, and the subjects of its decisions."""

RECORDS = "acmi-bus:memory:records"  # hash: id -> Record
ENTRIES = "acmi-bus:memory:entries"  # hash: id -> the memory packed for the index
CHANGES = "acmi-bus:memory:changes"  # ZSET: id, by the position of its last change or its deletion
FINGERPRINTS = "acmi-bus:memory:by-fingerprint"  # rows of current memories: fingerprint, id
LIKENESS = "acmi-bus:memory:likeness"  # rows of those too: a sign, position, sketch, id
SOURCES = "acmi-bus:memory:sources"  # rows of those from a Markdown file: project, file, id
CONTEXTS = "acmi-bus:memory:contexts"  # hash: context, "" for none -> count
RANKING = "acmi-bus:memory:ranking"  # hash: "weights" -> the learned weights
EDGES = "acmi-bus:memory:edges"  # hash: [source, type, target] -> epoch ms
EDGE_TYPES = "acmi-bus:memory:edge-types"  # hash: type -> count
PROVENANCE_ONLY = "acmi-bus:memory:provenance-only"  # ZSET: [source, target] said to respond, with no edge
EDGE_ONLY = "acmi-bus:memory:edge-only"  # ZSET: [source, target] with that edge and no such provenance
VECTORS = "acmi-bus:cache:vectors"  # hash, a cache: id -> embedding
IMPRESSIONS = "acmi-bus:cache:impressions"  # hash, a cache: agent and id -> what set it apart in a recall

SUBJECT_PREFIX = "memory:"
CHANGED = "#memories"  # wakes those who hold an index
WEIGHTS_SUBJECT = "memory-weights"


def subject(memory_id: str) -> str:
    """Also the `key` of the memory's events."""
    return SUBJECT_PREFIX + memory_id


def memory_id(key: str) -> str:
    return key.removeprefix(SUBJECT_PREFIX)


def fingerprint_subject(fingerprint: str) -> str:
    return f"memory-fingerprint:{fingerprint}"


def recalled_by(agent: str) -> str:
    """ZSET, a cache: the memories that recalls last showed the agent, by epoch ms."""
    return f"acmi-bus:cache:recalled:{agent}"


def edges_of(memory_id: str) -> str:
    """ZSET: [source, type, target] of the edges at either end, by epoch ms."""
    return f"acmi-bus:memory:edges-of:{memory_id}"


def topic(name: str) -> str:
    """ZSET: the current memories of `agent:<id>`, `work:<id>` or `correlation:<id>`, most active last.

    The procedural ones are also under `conventions:<project>`.
    """
    return f"acmi-bus:memory:topic:{name}"
