"""Recipes: what to quantize to, and by which methods."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from jgraph.errors import FileError, RecipeError, suggest
from jgraph.formats.files import replacing
from jgraph.numerics import Format
from jgraph.tables import Table, Tabular
from jgraph.targets import TARGETS

FLOAT = "float"
FP8 = ("float8_e4m3fn", "float8_e5m2")

_DEFAULTS: dict[str, Any] = {
    "weights": "int8",
    "symmetric_weights": True,
    "granularity": "channel",
    "block_size": 32,
    "rounding": "compensated",
    "activations": "uint8",
    "symmetric_activations": False,
    "dynamic": False,
    "observer": "mse",
    "percentile": 99.999,
    "equalize": True,
    "repair": True,
    "spare": 0.0,
    "target": "onnxruntime",
}
_NO_RANGES = {"equalize": False, "repair": False}

PRESETS: dict[str, dict[str, Any]] = {
    "w8a8": {"spare": 0.03},
    "w8a8-fast": {"observer": "minmax", "rounding": "nearest", **_NO_RANGES},
    "w8a8-dynamic": {"dynamic": True, **_NO_RANGES},
    "w8a16": {"activations": "int16", "observer": "minmax", **_NO_RANGES},
    "w4a8": {"weights": "int4", "rounding": "refined", "spare": 0.1, "repair": False},
    "w8": {"activations": FLOAT, **_NO_RANGES},
    "w4": {"weights": "int4", "granularity": "block", "rounding": "refined", "activations": FLOAT, **_NO_RANGES},
    "fp8": {"weights": FP8[0], "activations": FP8[0], "observer": "minmax", **_NO_RANGES},
}

_CHOICES: dict[str, tuple[Any, ...]] = {
    "weights": (FLOAT, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (*range(2, 9), 16)), *FP8),
    "activations": (FLOAT, "uint8", "int8", "uint16", "int16", *FP8),
    "granularity": ("tensor", "channel", "block"),
    "rounding": ("nearest", "compensated", "refined"),
    "observer": ("minmax", "percentile", "mse", "entropy"),
    "target": tuple(TARGETS),
}
_LIMITS = {"block_size": (2, 2**16), "percentile": (50, 100), "spare": (0, 1)}


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """How one layer is quantized. `docs/recipes.md` describes each setting; None leaves one as it is."""

    weights: Any = None
    symmetric_weights: Any = None
    granularity: Any = None
    block_size: Any = None
    rounding: Any = None
    activations: Any = None
    symmetric_activations: Any = None
    dynamic: Any = None
    observer: Any = None
    percentile: Any = None

    def __post_init__(self) -> None:
        for key, value in self.given().items():
            kind = type(_DEFAULTS[key])
            if type(value) is not kind and not (kind is float and type(value) is int):
                raise RecipeError(f"{key} must be a {kind.__name__} such as {_DEFAULTS[key]!r}, not {value!r}.")
            if key in _CHOICES and value not in _CHOICES[key]:
                raise RecipeError(f"{key} cannot be {value!r}. Choose from {', '.join(_CHOICES[key])}.")
            if key in _LIMITS and not _LIMITS[key][0] <= value <= _LIMITS[key][1]:
                raise RecipeError(f"{key} must be from {_LIMITS[key][0]} to {_LIMITS[key][1]}, not {value!r}.")

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {key: value for key in _DEFAULTS if (value := getattr(self, key, None)) is not None}

    @property
    def weight_format(self) -> Format | None:
        if self.weights in (FLOAT, *FP8):
            return None if self.weights == FLOAT else Format(self.weights)
        kind = self.weights.rstrip("0123456789")
        bits = int(self.weights.removeprefix(kind))
        storage = next(width for width in (4, 8, 16) if bits <= width)
        return Format(f"{kind}{storage}", self.symmetric_weights, bits)

    @property
    def activation_format(self) -> Format | None:
        if self.activations == FLOAT:
            return None
        if self.dynamic and (self.activations != "uint8" or self.symmetric_activations):
            raise RecipeError("ONNX's dynamic quantization is asymmetric uint8 only. Set dynamic=False for others.")
        return Format(self.activations, self.symmetric_activations)


@dataclass(frozen=True, repr=False)
class Rule(Settings):
    """Settings for the layers that match both a name, which may hold `*` and `?`, and an op type.

    >>> Rule("stage1/*", weights="int4")
    Rule(layer='stage1/*', weights='int4')
    """

    layer: str | None = None
    op: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        selectors = [value for value in (self.layer, self.op) if value is not None]
        if not selectors or not all(isinstance(value, str) for value in selectors):
            raise RecipeError(f"{self} needs a layer name or an op type, as text, to say where it applies.")
        if not self.given():
            raise RecipeError(f"{self} sets nothing. Give it a setting, such as weights='int4'.")

    def matches(self, layer: str, op_names: Iterable[str]) -> bool:
        named = self.layer is None or fnmatchcase(layer, self.layer.replace("[", "[[]"))
        return named and (self.op is None or self.op in op_names)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in (("layer", self.layer), ("op", self.op)) if value} | self.given()

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


@dataclass(frozen=True, repr=False)
class Recipe(Settings, Tabular):
    """A preset, with changes for all layers as keywords and for some layers as rules. A later rule wins.

    >>> Recipe("w8a8", [Rule(op="Gemm", weights="int4")], observer="percentile").observer
    'percentile'
    """

    preset: str = "w8a8"
    rules: Sequence[Rule] = ()
    equalize: Any = None
    repair: Any = None
    spare: Any = None
    target: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.preset, str) or self.preset not in PRESETS:
            raise RecipeError(f"there is no preset {self.preset!r}. Choose from {', '.join(PRESETS)}.")
        if not isinstance(self.rules, list | tuple) or not all(isinstance(rule, Rule) for rule in self.rules):
            raise RecipeError("rules must be a list of jg.Rule.")
        object.__setattr__(self, "rules", tuple(self.rules))
        for key, value in (_DEFAULTS | PRESETS[self.preset] | self.given()).items():
            object.__setattr__(self, key, value)
        super().__post_init__()

    @classmethod
    def of(cls, recipe: "Recipe | str | os.PathLike[str]") -> "Recipe":
        """The recipe itself, a preset by name, or a TOML file."""
        if isinstance(recipe, Recipe):
            return recipe
        is_path = isinstance(recipe, os.PathLike) or str(recipe).lower().endswith(".toml")
        return cls.load(recipe) if is_path else cls(recipe)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Reads a TOML file whose keys are the keywords, with a `[[rules]]` table for each rule."""
        try:
            settings = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise FileError(f"cannot read the recipe {path} as UTF-8 TOML: {error}") from error
        rules = settings.get("rules", [])
        if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
            raise RecipeError(f"in {path}, start each rule with a line that reads [[rules]].")
        if not settings:
            raise RecipeError(f'the recipe {path} is empty. Write at least: preset = "w8a8"')
        return _construct(cls, settings | {"rules": [_construct(Rule, rule) for rule in rules]})

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as temporary:
            temporary.write_text(self.to_toml(), encoding="utf-8")

    def to_toml(self) -> str:
        def lines(settings: Mapping[str, Any]) -> str:
            return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items())

        rules = "".join(f"\n[[rules]]\n{lines(rule.to_dict())}" for rule in self.rules)
        return lines({"preset": self.preset} | self.changes()) + rules

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with other settings or rules."""
        return _construct(Recipe, {"preset": self.preset, "rules": self.rules} | self.changes() | changes)

    def with_rules(self, *rules: Rule) -> "Recipe":
        """A copy with more rules, which win over its own."""
        return replace(self, rules=(*self.rules, *rules))

    def changes(self) -> dict[str, Any]:
        """The settings that differ from the preset's."""
        preset = _DEFAULTS | PRESETS[self.preset]
        return {key: value for key, value in self.given().items() if value != preset[key]}

    @property
    def name(self) -> str:
        return f"{self.preset} (edited)" if self.rules or self.changes() else self.preset

    def notes(self) -> list[str]:
        return [f"Recipe {self.name}."]

    def tables(self) -> list[Table]:
        rules = [
            (rule.layer or "*", rule.op or "*", *setting) for rule in self.rules for setting in rule.given().items()
        ]
        tables = [Table("Settings", ("setting", "value"), [(key, str(value)) for key, value in self.given().items()])]
        return tables + [Table("Rules", ("layer", "op", "setting", "value"), rules)] * bool(rules)


def _construct(kind: Any, settings: Mapping[str, Any]) -> Any:
    known = [field.name for field in fields(kind)]
    for key in settings:
        if key not in known:
            raise RecipeError(f"a {kind.__name__.lower()} has no setting {key!r}. {suggest(key, known)}")
    return kind(**settings)
