"""Gives each repository a short project name, which no unrelated repository of the tenant has."""

import re

from acmi_bus.bus.core import Capability, Change, Draft, Entry, Projection
from acmi_bus.bus.redis import reads, together
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import ProjectNamed
from acmi_bus.schemas.values import digest

_BY_IDENTITY = "acmi-bus:projects:by-identity"  # hash: identity -> project
_IDENTITIES = "acmi-bus:projects:identities"  # hash: project -> the identity that it was given last
_SUBJECT = "the names of projects"
_LONGEST = 40

projects = Projection()


@projects.on(ProjectNamed)
def _name(view: Draft, entry: Entry) -> None:
    view.put(_BY_IDENTITY, entry.data["identity"], entry.data["project"])
    view.put(_IDENTITIES, entry.data["project"], entry.data["identity"])


class Projects(Capability):
    """Which project a repository is."""

    async def name(
        self, wanted: str, *, folder: str, remote: str | None = None, register: bool = True
    ) -> str:
        """The project of the repository with this remote or, if it has none, in this folder.

        A new one is called `wanted`, with a suffix if that is taken. Without `register`, nothing is written.
        """
        local, identity = digest(folder), digest(remote or folder)
        plain = ids.project_in(re.sub(r"[^\w.-]+", "-", wanted)[:_LONGEST].strip("-.")) or "project"
        choices = [plain, f"{plain}-{identity[:4]}", f"{plain}-{identity}"]

        async def decide() -> Change[str]:
            snapshot = await self._read(
                together(
                    reads.json_field(_BY_IDENTITY, identity),
                    reads.json_field(_BY_IDENTITY, local),
                    reads.fields(_IDENTITIES, choices, bool),
                )
            )
            known, of_folder, taken = snapshot.value
            if known:
                return Change([], result=known)
            # A repository that gets its first remote stays the project that it was.
            stays = of_folder and await self._get(reads.json_field(_IDENTITIES, of_folder)) == local
            name = of_folder if stays else choices[taken.index(None)]
            event = ProjectNamed(identity=identity, project=name)
            return Change([event], [snapshot.unchanged(_SUBJECT)], [_SUBJECT], essential=True, result=name)

        writes = register and not self._caller.read_only
        return str((await (self._handle.writer.write_now(decide) if writes else decide())).result)
