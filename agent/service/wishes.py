"""Follows what is wanted of the node: its files, its label and its ConfigMap."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from agent.model.problems import Problem, UsageError, error
from agent.model.profile import Request
from agent.model.settings import Settings
from agent.model.value import replace
from agent.service import selection

if TYPE_CHECKING:
    from agent.kube import Api

SETTLE_SECONDS = 0.05
_UNREAD = error("not-read-yet", "the Kubernetes API has not answered yet")


def fingerprint(*paths: str | Path | None) -> tuple[object, ...]:
    """Changes whenever one of the files does, or a file in one of the directories."""

    def marks(path: Path) -> Iterator[object]:
        with suppress(OSError):
            for file in (path, *(sorted(path.iterdir()) if path.is_dir() else ())):
                with suppress(OSError):
                    status = os.stat(file)  # noqa: PTH116
                    yield file.name, status.st_ino, status.st_size, status.st_ctime_ns

    return tuple(tuple(marks(Path(path))) for path in paths if path and path != "-")


class Wishes:
    """`load` merges the options with the desired-state file as it is then."""

    def __init__(self, settings: Settings, load: Callable[[], Settings], wake: Callable[[], None]) -> None:
        self.settings = settings
        self.label: str | None = None
        self.api: Api | None = None
        self._load = load
        self._seen: object = None
        self._broken: Problem | None = None
        self._chosen: tuple[object, Request] | None = None
        self._piped = selection.read_source(settings, None) if settings.source == "-" else None
        self._node = self._configmap = None
        if settings.node_name or settings.configmap:
            from agent import kube

            self.api = kube.Api()
            if settings.node_name:
                self._node = kube.NodeWatch(self.api, settings.node_name, wake)
            if settings.configmap:
                namespace, name = settings.configmap.split("/")
                self._configmap = kube.ConfigMapWatch(self.api, namespace, name, wake)
        self._watches = [watch for watch in (self._node, self._configmap) if watch]
        for watch in self._watches:
            watch.start()

    @property
    def awaited(self) -> bool:
        """The API has neither answered nor failed yet."""
        return any(not watch.current.read and not watch.current.error for watch in self._watches)

    @property
    def labels(self) -> Mapping[str, str] | None:
        return self._node.current.value if self._node else None

    def files_changed(self) -> bool:
        return self._files() != self._seen

    def forget(self) -> None:
        self._seen = self._chosen = None

    def reload(self) -> None:
        """Settings that have become wrong leave the old ones in place, and the request unmet."""
        while (now := self._files()) != self._seen:
            # An editor that writes in place shows half a file first, and that may well be a valid profile.
            if self._seen is not None:
                time.sleep(SETTLE_SECONDS)
                if self._files() != now:
                    return
            self._seen, self._broken = now, None
            try:
                settings = self._load()
                selection.check(settings)
                self.settings = settings
            except UsageError as failure:
                self._broken = failure.problem

    def request(self) -> Request:
        """Never one that rests on a label, or a ConfigMap, that has not been read."""
        node, configmap = (watch and watch.current for watch in (self._node, self._configmap))
        watched = [each for each in (node, configmap) if each]
        self.label = (node.value or {}).get(self.settings.node_label) if node else None
        if unread := [each.error or _UNREAD for each in watched if not each.read]:
            return Request(self.label, None, tuple(dict.fromkeys(unread)))
        if self._broken:
            return Request(self.label, None, (self._broken,))
        request = self._choose(configmap.value if configmap else None)
        stale = dict.fromkeys(replace(each.error, severity="warning") for each in watched if each.error)
        return replace(request, problems=(*request.problems, *stale))

    def stop(self) -> None:
        for watch in self._watches:
            watch.stop()

    def _choose(self, data: Mapping[str, str] | None) -> Request:
        inputs = (self._seen, self.label, data)
        # A failed read may succeed with no change to the file, so only a profile is kept.
        if not self._chosen or self._chosen[0] != inputs or not self._chosen[1].profile:
            try:
                source = self._piped or selection.read_source(self.settings, data)
            except UsageError as failure:
                return Request(self.label, None, (failure.problem,))
            self._chosen = inputs, selection.choose(self.settings, self.label, source)
        return self._chosen[1]

    def _files(self) -> object:
        return fingerprint(self.settings.config, self.settings.source)
