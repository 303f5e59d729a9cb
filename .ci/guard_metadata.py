"""Takes the guard's metadata from the whole project's, so that no version is written twice."""

import tomllib
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class FromWholeProject(MetadataHookInterface):
    def update(self, metadata):
        whole = tomllib.loads(Path(self.root, "../../pyproject.toml").read_text(encoding="utf-8"))["project"]
        requirements = {Requirement(line).name: line for line in whole["dependencies"]}
        metadata.update({field: whole[field] for field in ("version", "requires-python", "scripts")})
        metadata["dependencies"] = [requirements[name] for name in self.config["dependencies"]]
        metadata["optional-dependencies"] = {
            name: whole["optional-dependencies"][name] for name in self.config["extras"]
        } | {"gateway": [requirements[name] for name in self.config["gateway"]]}
