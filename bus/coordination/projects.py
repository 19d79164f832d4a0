"""Gives each repository a short project name, which no unrelated repository of the tenant has."""

import logging
import re
from collections.abc import Sequence
from secrets import token_hex

from pydantic_core import from_json

from acmi_bus.bus.core import Capability, Change, Draft, Entry, Projection
from acmi_bus.bus.redis import reads, together
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import FORMER_IDENTITIES, ProjectNamed
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.values import digest

logger = logging.getLogger(__name__)

_BY_IDENTITY = "acmi-bus:projects:by-identity"  # hash: identity -> project
_IDENTITIES = "acmi-bus:projects:identities"  # hash: project -> the identity that it was given last
_SUBJECT = "the names of projects"
_LONGEST = 40
_JOINED = "this was the project %s, but its new remote is %s's. To stay: git config acmi-bus.project %s"

projects = Projection()


@projects.on(ProjectNamed)
def _name(view: Draft, entry: Entry) -> None:
    view.put(_BY_IDENTITY, entry.data["identity"], entry.data["project"])
    view.put(_IDENTITIES, entry.data["project"], entry.data["identity"])


class Projects(Capability):
    """Which project a repository is."""

    async def name(
        self,
        wanted: str,
        *,
        folder: str,
        remote: str | None = None,
        formerly: Sequence[str] | None = None,
        register: bool = True,
    ) -> str:
        """The project of the repository with this remote or, if it has none, in this folder.

        `formerly` has the remotes and folders that it has had, newest first, so that it stays the project
        that it was. A new one is called `wanted`, with a suffix if that is taken. Without `register`, nothing
        is written.
        """
        if isinstance(formerly, str) or len(formerly or ()) > FORMER_IDENTITIES:
            raise InvalidArgument(f"give a list of at most {FORMER_IDENTITIES}", field="formerly")
        earlier = [digest(each) for each in formerly or ()]
        local, identity = digest(folder), digest(remote or folder)
        plain = ids.project_in(re.sub(r"[^\w.-]+", "-", wanted)[:_LONGEST].strip("-.")) or "project"
        choices = [plain, f"{plain}-{identity[:4]}", f"{plain}-{identity}", f"{plain}-{token_hex(4)}"]

        async def decide() -> Change[str]:
            snapshot = await self._read(
                together(
                    reads.fields(_BY_IDENTITY, [identity, local, *earlier], from_json),
                    reads.fields(_IDENTITIES, choices, bool),
                )
            )
            (known, of_folder, *former), taken = snapshot.value
            was = next(filter(None, former), None)
            is_known = known and (remote or formerly is None or identity in earlier)
            # The project that began in this folder may since have moved, or have got a remote.
            is_here = (
                not is_known
                and of_folder
                and await self._get(reads.json_field(_IDENTITIES, of_folder)) == local
            )
            if is_known or (is_here and not remote and not was):
                if was not in (None, known):
                    logger.warning(_JOINED, was, known, was)
                return Change([], result=known)
            name = str(was or (of_folder if is_here else choices[taken.index(None)]))
            event = ProjectNamed(identity=identity, project=name)
            return Change([event], [snapshot.unchanged(_SUBJECT)], [_SUBJECT], essential=True, result=name)

        writes = register and not self._caller.read_only
        return str((await (self._handle.writer.write_now(decide) if writes else decide())).result)
