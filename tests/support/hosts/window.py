"""What a test can do with a window of any host."""

from support.hosts.process import HostProcess
from support.hosts.script import Edit, HostTool, Shell, Write


class Window:
    """One host process with a model of its own. Its user allows whatever it asks; `asked` keeps a list."""

    program: str
    model_api: type

    def __init__(self, desk, folder, env):
        self.desk, self.folder = desk, folder
        self.session_id = None
        self.asked = []
        self.process = None
        self.model = self.model_api(self._as_host_tool)
        self.env = desk.env | self.variables() | env

    def turn(self, prompt, steps=()):
        self.model.begin(steps)
        self.prompt(prompt)
        return self._finish()

    def woken_by(self, action, steps=()):
        """The turn that the idle host starts by itself after `action()`."""
        self.model.begin(steps)
        action()
        self.wait_for_turn_end()
        return self._finish()

    def compact(self, summary="The story so far."):
        self.model.begin([], last_words=summary)
        self.start_compaction()
        return self.model.finish()

    def run_headless(self, prompt, steps, resume):
        self.model.begin(steps)
        self.launch(self.headless_arguments(prompt, resume))
        self.process.close()
        self.session_id = next(filter(None, map(self.session_id_in, self.process.messages)))
        return self._finish()

    def close(self):
        self.process.close()

    def kill(self):
        self.process.kill()

    def discard(self):
        if self.process:
            self.process.discard()
        self.model.close()

    def launch(self, arguments):
        self.process = HostProcess([self.program, *arguments], self.folder, self.env, self.answer)

    def answer(self, message):
        """The user's reply, if the message is a question."""

    def _finish(self):
        turn = self.model.finish()
        assert turn.requests, f"the host never asked the model\n{self.process.last_output()}"
        return turn

    def _as_host_tool(self, step, tools):
        if isinstance(step, Write):
            return self.write_tool(step.path, step.text)
        if isinstance(step, Edit):
            return self.edit_tool(step.path, step.old, step.new)
        if isinstance(step, Shell):
            return self.shell_tool(step.command)
        found = [(namespace, name) for namespace, name in tools if name.endswith(step.tool)]
        assert len(found) == 1, f"the host offers no one tool {step.tool}: {[name for _, name in tools]}"
        [(namespace, name)] = found
        return HostTool(name, step.arguments, namespace)

    def clear(self):
        raise NotImplementedError(f"{self.program} cannot be cleared from here")

    def start_compaction(self):
        raise NotImplementedError(f"{self.program} cannot be compacted from here")

    def wait_for_turn_end(self):
        raise NotImplementedError(f"nothing wakes an idle {self.program}")
