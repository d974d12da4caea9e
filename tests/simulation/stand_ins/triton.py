"""Triton's model manager in explicit mode, as a state machine with no clock and no transport.

test_contract.py holds it to a real Triton. A model's weights are a JSON file: see backends.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.simulation.stand_ins.backends import BackendError, start_backend

Files = Mapping[str, bytes]
Repository = Callable[[str], Files | None]
"""A model's files, such as `config.pbtxt`. None if it has no folder or the store is down."""

NANOSECONDS_PER_REQUEST = 1_000_000


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code
        """The name of a gRPC status code."""


@dataclass(eq=False)
class Model:
    """One load of a model. A reload makes another."""

    config: ModelConfig
    files: Files
    run: Callable | None = None
    succeeded: int = 0
    failed: int = 0
    callers: set[str] = field(default_factory=set)
    """The names by which the requests came that it has answered."""

    @property
    def target(self):
        steps = self.config.ensemble_scheduling.step
        return steps[0].model_name if steps else None


class SimulatedTriton:
    def __init__(self, repository: Repository, on_change: Callable[[], None] = lambda: None):
        self.repository = repository
        self.models: dict[str, Model] = {}
        """Those that are ready."""
        self._on_change = on_change
        self._known: set[str] = set()
        self._orphans: dict[str, Model] = {}
        """Ensembles that lack their target, and come back with it."""

    def load(self, name, config: str | None = None, files: Files | None = None):
        """With `config`, as JSON, and `files`, the repository's folder is not read."""
        try:
            given = Model(json_format.Parse(config, ModelConfig()), files) if config else None
            self._load(name, given)
        finally:
            self._on_change()

    def unload(self, name):
        self._orphans.pop(name, None)
        self._take_down(name)
        self._on_change()

    def model(self, name) -> Model:
        if name in self.models:
            return self.models[name]
        cause = "has no available versions" if name in self._known else "is not found"
        raise Refused("NOT_FOUND", f"Request for unknown model: '{name}' {cause}")

    def infer(self, name, inputs, caller=None, counted=True):
        """`counted=False` shows what a request would get, and leaves no trace."""
        model, caller = self.model(name), caller or name
        try:
            if model.target:
                mapping = model.config.ensemble_scheduling.step[0].input_map
                passed = {
                    key: inputs[source] for key, source in mapping.items() if source in inputs
                }
                outputs = self.infer(model.target, passed, caller, counted)
            else:
                outputs = model.run(inputs, lambda to: self.infer(to, inputs, caller, counted))
        except (Refused, BackendError) as error:
            # An ensemble counts each failure of its step twice.
            model.failed += counted * (2 if model.target else 1)
            raise Refused("INTERNAL", str(error)) from None
        if counted:
            model.succeeded += 1
            model.callers.add(caller)
        return outputs

    def _load(self, name, given=None):
        model = given or self._poll(name)
        try:
            if model.target:
                self._load(model.target)
        finally:
            # So a switch can return an error and still take effect.
            if given or model is not self.models.get(name):
                self._start(name, model)

    def _poll(self, name):
        files = self.repository(name)
        if not files or "config.pbtxt" not in files:
            message = f"failed to load '{name}', failed to poll from model repository"
            raise Refused("INTERNAL", message)
        if name in self.models and self.models[name].files == files:
            return self.models[name]
        return Model(text_format.Parse(files["config.pbtxt"].decode(), ModelConfig()), dict(files))

    def _start(self, name, model):
        self._known.add(name)
        self._orphans.pop(name, None)
        if not model.target:
            try:
                model.run = start_backend(model.config, model.files, self.repository, self.models)
            except BackendError as error:
                message = f"load failed for model '{name}': version 1 is at UNAVAILABLE state"
                raise Refused("INVALID_ARGUMENT", f"{message}: {error}") from None
        elif cause := self._misfit(model):
            # Unlike any other model, an ensemble does not outlive a failed reload.
            self._take_down(name)
            self._orphans[name] = model
            raise Refused("INVALID_ARGUMENT", f"load failed for model '{name}': {cause}")
        self.models[name] = model
        for other, ensemble in (self.models | self._orphans).items():
            if ensemble.target == name:
                self._revive(other, ensemble)

    def _revive(self, name, ensemble):
        if self._misfit(ensemble):
            self._take_down(name)
            self._orphans[name] = ensemble
        else:
            self._start(name, Model(ensemble.config, ensemble.files))

    def _misfit(self, ensemble):
        if (target := self.models.get(ensemble.target)) is None:
            return f"it depends on '{ensemble.target}' which has no loaded version"
        ours, theirs = ensemble.config, target.config
        if theirs.max_batch_size < ours.max_batch_size:
            return "it allows a larger batch size than its step"
        types = {each.name: each.data_type for each in (*theirs.input, *theirs.output)}
        if any(types.get(each.name) != each.data_type for each in (*ours.input, *ours.output)):
            return "a tensor is inconsistent with its step"
        return None

    def _take_down(self, name):
        if self.models.pop(name, None):
            for other in [each for each, model in self.models.items() if model.target == name]:
                self._orphans[other] = self.models[other]
                self._take_down(other)
