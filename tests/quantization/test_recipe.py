import numpy as np
import pytest

import jgraph as jg

RECIPE = jg.Recipe(
    "w4a8", [jg.Rule('é "[0]"/*', weights="int8"), jg.Rule(op="Gemm", activations="float")], percentile=99
)


def test_a_recipe_survives_its_file(tmp_path):
    RECIPE.save(tmp_path / "recipe.toml")
    assert jg.Recipe.of(str(tmp_path / "recipe.toml")) == RECIPE


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert jg.Recipe.load(tmp_path / "recipe.toml") == RECIPE


def test_replace_keeps_the_rest():
    changed = RECIPE.replace(observer="entropy")
    assert (changed.observer, changed.weights, changed.percentile, changed.rules) == (
        "entropy",
        "int4",
        99,
        RECIPE.rules,
    )


def test_brackets_in_a_name_are_literal():
    assert jg.Rule("layers[0]/*", weights="int4").matches("layers[0]/conv", ["Conv"])
    assert not jg.Rule("layers[0]/*", weights="int4").matches("layers0/conv", ["Conv"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("weights = int4", "TOML"),
        ('wieghts = "int4"', "no setting 'wieghts'.*'weights'"),
        ('weights = "int9"', "cannot be 'int9'"),
        ("weights = 4", "such as 'int8'"),
        ('equalize = "no"', "must be a bool"),
        ("percentile = 0.999", "from 50 to 100"),
        ('[rules]\nop = "Conv"', r"\[\[rules\]\]"),
        ('[[rules]]\nweights = "int4"', "needs a layer name or an op type"),
        ('[[rules]]\nop = "Conv"', "sets nothing"),
    ],
)
def test_mistakes_in_a_file_are_named(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(jg.Error, match=message):
        jg.Recipe.load(tmp_path / "recipe.toml")


def test_numpy_scalars_are_settings():
    recipe = jg.Recipe(
        percentile=np.float64(99.9), block_size=np.int64(16), equalize=np.False_, weights=np.str_("int4")
    )
    assert recipe.to_toml() == jg.Recipe(percentile=99.9, block_size=16, equalize=False, weights="int4").to_toml()
