"""The names of `acmi_bus.bus` that most processes never use. It imports them when one is first asked for."""

from acmi_bus.bus.access.tokens import NewToken, Token
from acmi_bus.bus.blocking import BlockingBus
from acmi_bus.bus.consumers.consumers import ConsumerOptions, ConsumerStatus
from acmi_bus.bus.consumers.notifiers import Notifier
from acmi_bus.bus.consumers.progress import Parked
from acmi_bus.bus.consumers.webhooks import Webhook
from acmi_bus.bus.custody.archiving import Archived
from acmi_bus.bus.custody.backup import Exported
from acmi_bus.bus.custody.bridge.bridge import BridgeStatus
from acmi_bus.bus.custody.forgetting.job import Forgetting
from acmi_bus.bus.custody.migration import Migration, Note
from acmi_bus.bus.custody.purge import Purge
from acmi_bus.bus.custody.reconciliation import Comparison, Difference
from acmi_bus.bus.custody.restoration import Imported
from acmi_bus.bus.custody.retention import RetentionPolicy, RetentionRun
from acmi_bus.bus.custody.snapshots import restore_backup
from acmi_bus.bus.custody.writing_off import WrittenOff
from acmi_bus.bus.tenants import Tenants
