"""What a tool's JSON schema says of its arguments."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

MAX_BRANCHES = 1024  # visited for one value, which also ends a circle of references
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Schema:
    """A node of a client's schema, which may be malformed. `root` resolves its references."""

    node: Any
    root: Any

    @classmethod
    def of(cls, root: Any) -> "Schema":
        return cls(root, root)

    def get(self, keyword: str, default: Any = None) -> Any:
        """With a `default`, a value of another type counts as missing."""
        value = self.node.get(keyword) if isinstance(self.node, dict) else None
        return value if default is None or isinstance(value, type(default)) else default

    def child(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    @cached_property
    def properties(self) -> dict[str, "Schema"]:
        """The properties of all its branches together."""
        nodes: dict[str, list[Any]] = {}
        for branch in self.branches():
            for key, node in branch.get("properties", {}).items():
                nodes.setdefault(key, []).append(node)
        return {key: self.child({"anyOf": options}) for key, options in nodes.items()}

    def argument(self, key: str) -> "Schema":
        return self.properties.get(key) or self.child(self.get("additionalProperties"))

    @property
    def constants(self) -> list[Any] | None:
        if isinstance(self.node, dict) and "const" in self.node:
            return [self.node["const"]]
        return self.get("enum", []) or None

    @property
    def type(self) -> str | None:
        """A branch's types. None allows any value."""
        if self.get("type") is None and self.get("properties") is not None:
            return "object"
        return self.get("type", "") or None

    def allows(self, value: Any) -> bool:
        """Judges by its type and constants alone."""
        name = TYPE_NAMES[type(value)]
        for branch in self.branches():
            kind = "number" if branch.type == "integer" else branch.type
            if kind in (None, name) and value in (branch.constants or [value]):
                return True
        return False

    def branches(self) -> Iterator["Schema"]:
        """The alternatives, each with at most one type, and no reference or union at its top."""
        waiting = [self.node]
        for _ in range(MAX_BRANCHES):
            if not waiting:
                return
            node = waiting.pop()
            if alternatives := self._expand(node if isinstance(node, dict) else {}):
                waiting += reversed(alternatives)
            elif node is not False:
                yield self.child(node)

    def _expand(self, node: dict[str, Any]) -> list[dict[str, Any]]:
        def merged(keyword: str, parts: list[Any]) -> dict[str, Any]:
            result = {name: value for name, value in node.items() if name != keyword}
            for part in parts:
                result |= part if isinstance(part, dict) else {}
            return result

        if isinstance(node.get("$ref"), str):
            return [merged("$ref", [self._resolve(node["$ref"])])]
        if isinstance(node.get("allOf"), list):
            return [merged("allOf", node["allOf"])]
        for keyword in ("anyOf", "oneOf"):
            if isinstance(node.get(keyword), list):
                return [merged(keyword, [option]) for option in node[keyword]]
        if isinstance(node.get("type"), list):
            return [node | {"type": name} for name in node["type"]]
        if node.get("nullable") is True:  # OpenAPI's spelling
            return [merged("nullable", []), {"type": "null"}]
        return []

    def _resolve(self, reference: str) -> Any:
        node = self.root if reference.startswith("#") else None  # nothing is ever fetched
        for step in reference.split("/")[1:]:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node.get(name) if isinstance(node, dict) else None
        return node
