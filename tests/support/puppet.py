"""A real backend whose steps a test can hold, slow, break or script, from any process.

`python -m tests.support.puppet FOLDER serve ...` is the `tailrace` command with a puppet in place.
"""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace


class Strings:
    """Each string is a file in one folder, and is pulled while the file exists.

    hold_load, hold: the load or the step waits. slow: a step takes 10 ms more, times the value.
    crash: the step raises. script: each sequence admitted from now on generates these tokens first.
    cues: pairs of a cue and a script, both tokens. The last cue that a prompt contains chooses its script.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def pull(self, name, value=True):
        (self.folder / "draft").write_text(json.dumps(value))
        (self.folder / "draft").rename(self.folder / name)

    def release(self, name):
        (self.folder / name).unlink(missing_ok=True)

    @contextmanager
    def pulled(self, name, value=True):
        self.pull(name, value)
        try:
            yield
        finally:
            self.release(name)

    def get(self, name):
        try:
            return json.loads((self.folder / name).read_text())
        except FileNotFoundError:
            return None

    def wait_while(self, name):
        while self.get(name):
            time.sleep(0.005)

    def load_backend(self, checkpoint, args):
        from tailrace.backends import load_backend

        self.wait_while("hold_load")
        return Puppet(load_backend(checkpoint, args), self)


class Puppet:
    def __init__(self, backend, strings):
        self.info = replace(backend.info, drafts_cheaply=False)  # A script goes a token to a step.
        self.close = backend.close
        self.sample = backend.sample
        self.load_adapter, self.watch = backend.load_adapter, backend.watch
        self.read_blocks, self.write_blocks = backend.read_blocks, backend.write_blocks
        self._backend = backend
        self._strings = strings
        self._scripts = {}

    def submit(self, step):
        for admission in step.new_sequences:
            self._scripts[admission.slot] = iter(self._script_for(admission.tokens))
        self._sampled_slots = [step.slots[chunk] for chunk in step.sampled]
        self._backend.submit(step)

    def _script_for(self, prompt):
        for cue, script in reversed(self._strings.get("cues") or ()):
            if any(list(prompt[at : at + len(cue)]) == cue for at in range(len(prompt))):
                return script
        return self._strings.get("script") or ()

    def collect(self):
        result = self._backend.collect()
        self._strings.wait_while("hold")
        if slowness := self._strings.get("slow"):
            time.sleep(0.01 * slowness)
        if self._strings.get("crash"):
            raise RuntimeError("crashed by the test")
        pairs = zip(self._sampled_slots, result.tokens, strict=True)
        result.tokens = [next(self._scripts[slot], token) for slot, token in pairs]
        return result


if __name__ == "__main__":
    from tailrace.cli import main
    from tailrace.service import loading

    loading.load_backend = Strings(sys.argv[1]).load_backend
    main(sys.argv[2:])
