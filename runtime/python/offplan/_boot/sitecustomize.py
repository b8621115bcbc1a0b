"""Loads offplan into an unedited script. `offprof` and `offplan` put this folder first on PYTHONPATH.

Every Python that the command starts runs this, wrappers and helpers too, so it does nothing costly until torch is
imported, and it leaves the environment alone until a process claims the training for itself. That process may yet start
further ranks, as Lightning and `torch.multiprocessing.spawn` do, so until its first backward pass it only narrows the
request to those.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

BOOT = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(BOOT)
VARIABLE = "OFFPLAN_LAUNCH"


class Launch:
    """The launcher's request, and an import hook that acts on it as soon as `import torch` is complete."""

    def __init__(self, request: str) -> None:
        self.request, self.settings = json.loads(request), json.loads(request)
        self.claimant = self.settings.pop("claimant", None)  # The local rank of a parent that trains.
        self.trail = self.settings.get("trail")
        if "command" in self.settings:  # It is only ever shown, so it must be proper text. Paths keep their bytes.
            self.settings["command"] = os.fsencode(self.settings["command"]).decode("utf-8", "replace")
        self.searching = False

    def reach(self, stage: str) -> None:
        """Tells `offprof` how far the script got, so that it can say why there is no profile."""
        if self.trail is None:
            return
        try:
            descriptor = os.open(self.trail, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        except OSError:
            return
        try:
            # The launcher may be gone, and its process id another's.
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:offprof"):
                os.write(descriptor, f"{stage}\n".encode())
        finally:
            os.close(descriptor)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "offplan":  # The launcher's own, whichever this Python has installed, if any.
            return importlib.util.spec_from_file_location(name, os.path.join(PACKAGE, "__init__.py"))
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = TorchLoader(spec, self)  # type: ignore[assignment]
        return spec

    def start(self) -> None:
        self.reach("torch")
        try:
            if self.claimant is not None and os.environ.get("LOCAL_RANK", self.claimant) == self.claimant:
                return self.await_process_group()
            if sys.version_info < (3, 10):  # noqa: UP036 (the script chooses its own Python)
                raise RuntimeError(f"offplan needs Python 3.10 or later, and {sys.executable} is older")
            launch = importlib.import_module("offplan._session.launch")
        finally:
            if self in sys.meta_path:
                sys.meta_path.remove(self)
        launch.start(self.settings, self.claim)
        return None

    def await_process_group(self) -> None:
        """A child that no variable marks as a rank is left alone unless it joins a job."""
        distributed = sys.modules.get("torch.distributed")
        original = getattr(distributed, "init_process_group", None)
        if distributed is None or original is None:
            return

        @functools.wraps(original)
        def join(*args: object, **kwargs: object) -> None:
            original(*args, **kwargs)
            if self.claimant is not None and distributed.get_world_size() > 1:
                self.claimant = None
                sys.meta_path.insert(0, self)
                self.start()

        vars(distributed)["init_process_group"] = join

    def claim(self, ranks_may_follow: bool = False) -> None:
        """This process trains: from here on, its children start without offplan."""
        self.reach("training")
        if ranks_may_follow:
            os.environ[VARIABLE] = json.dumps({**self.request, "claimant": os.environ.get("LOCAL_RANK", "0")})
            return
        os.environ.pop(VARIABLE, None)
        entries = [entry for entry in os.environ.get("PYTHONPATH", BOOT).split(os.pathsep) if entry != BOOT]
        if entries:
            os.environ["PYTHONPATH"] = os.pathsep.join(entries)
        else:
            os.environ.pop("PYTHONPATH", None)


class TorchLoader:
    """Stands in for torch's loader until it runs. Libraries that only ask whether torch exists never run it."""

    def __init__(self, spec: ModuleSpec, launch: Launch) -> None:
        assert spec.loader is not None
        self._spec, self._loader, self._launch = spec, spec.loader, launch

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._launch.start()


def run_other_sitecustomize() -> None:
    """Imports the module that this one hides, so that Python reports its errors as usual."""
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours  # The import that is running us expects an entry.


def boot() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != BOOT]
    sys.path_importer_cache.pop(BOOT, None)
    if VARIABLE in os.environ:
        launch = Launch(os.environ[VARIABLE])
        launch.reach("python")
        sys.meta_path.insert(0, launch)
        if "torch" in sys.modules:  # A .pth file imported it.
            launch.start()
    run_other_sitecustomize()


boot()
