"""The engine: the log, its writer and its views. These names are what a capability is written with."""

from acmi_bus.bus.core.capability import Capability, Handle, Part
from acmi_bus.bus.core.change import Change, WriteOptions
from acmi_bus.bus.core.draft import Draft
from acmi_bus.bus.core.engine import Engine
from acmi_bus.bus.core.entries import Entries
from acmi_bus.bus.core.entry import Entry, Mark
from acmi_bus.bus.core.log import Condition
from acmi_bus.bus.core.projection import Projection
from acmi_bus.bus.core.views import Snapshot
